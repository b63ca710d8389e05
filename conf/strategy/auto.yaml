# The planner chooses the fastest layout that fits in memory, with any kind of parallelism.
name: auto
uses: auto
