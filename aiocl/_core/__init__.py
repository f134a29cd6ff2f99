"""Order, failure and progress: what waits for what, where data is, and what moves work on."""
