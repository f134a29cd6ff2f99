"""Jobs on a Dask cluster. Dask schedules, carries and retries; each job is one async task."""
