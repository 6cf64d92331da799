site_name: ketlearn
site_description: Quantum-enhanced machine learning, beside an honest classical baseline
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - tables
  - toc
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            inherited_members: true
            heading_level: 2
            separate_signature: true
            line_length: 100
            show_bases: false
            docstring_section_style: list
            members_order: __all__
            merge_init_into_class: true
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - Tutorials:
      - A table: tutorials/table.md
      - A time series: tutorials/time-series.md
      - Hardware: tutorials/hardware.md
      - A 100-qubit experiment: tutorials/wide-circuits.md
  - Guides:
      - commands.md
      - tables.md
      - verdicts.md
      - comparing-models.md
      - saving.md
      - methods/journal.md
      - clusters.md
      - pytorch.md
      - backends.md
  - Coming from:
      - Qiskit Machine Learning: migration/qiskit-ml.md
      - PennyLane: migration/pennylane.md
      - sQUlearn: migration/squlearn.md
  - Methods:
      - methods/feature-maps.md
      - methods/simulation.md
      - methods/state-vectors.md
      - methods/kernels.md
      - methods/svm.md
      - methods/kernel-methods.md
      - methods/quantum-data.md
      - methods/screening.md
      - methods/noisy-kernels.md
      - methods/noise.md
      - methods/devices.md
      - methods/mitigation.md
      - methods/reservoirs.md
      - methods/forecasting.md
      - methods/capacity.md
      - methods/qnn.md
      - methods/optimizers.md
      - methods/trainability.md
      - methods/teacher-student.md
      - methods/graphs.md
      - methods/generative.md
      - methods/amplitude-estimation.md
      - methods/reinforcement-learning.md
      - methods/certification.md
      - methods/photonic.md
  - Evidence:
      - Performance:
          - At a glance: performance.md
          - performance/wide-circuits.md
          - performance/state-vectors.md
          - performance/models.md
          - performance/interfaces.md
          - performance/other-families.md
          - performance/survey.md
      - Results:
          - At a glance: results.md
          - Kernels: results/kernels.md
          - Wide circuits: results/wide-circuits.md
          - Reservoirs: results/reservoirs.md
          - Device twins: results/twins.md
          - Forecasts: results/forecasts.md
          - Variational models: results/variational.md
          - Qiskit ML's tutorials: results/tutorials.md
          - Graphs and molecules: results/graphs.md
          - Generative optimisation: results/generative.md
          - Algorithms and experiments: results/algorithms.md
      - papers.md
  - API reference:
      - reference/ketlearn.md
      - reference/kernels.md
      - reference/feature_maps.md
      - reference/backends.md
      - reference/noise.md
      - reference/reservoirs.md
      - reference/variational.md
      - reference/primitives.md
      - reference/graphs.md
      - reference/generative.md
      - reference/amplitude.md
      - reference/certification.md
      - reference/photonic.md
      - reference/datasets.md
  - architecture.md
