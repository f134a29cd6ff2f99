site_name: aiocl
site_description: An async runtime for OpenCL in Python
theme:
  name: material
  font: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_signature_annotations: true
            heading_level: 3
            members_order: source
            inherited_members: true
            filters: ["!^_", "^__(call|getitem)__$"]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - tutorial.md
  - guarantees.md
  - data.md
  - large-data.md
  - arrays.md
  - kernels.md
  - solvers.md
  - long-work.md
  - many-devices.md
  - services.md
  - scripts.md
  - pyopencl.md
  - debugging.md
  - testing.md
  - tracing.md
  - dask.md
  - command-line.md
  - api.md
  - benchmarks.md
  - architecture.md
  - drivers.md
