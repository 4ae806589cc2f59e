# The same problem as an OpenEvolve project. evograft.toml is evograft's own form.
max_iterations: 50
llm:
  primary_model: gpt-6.1-terra
prompt:
  system_message: >-
    Maximise the sum of the radii of 26 circles in the unit square. The check is exact: an overlap
    or overhang of any size fails. Use only the standard library, and finish within 20 seconds.
database:
  num_islands: 3
evaluator:
  timeout: 30
