# The planner may use any kind of parallelism.
name: auto
uses: auto
