site_name: ardist
site_description: Any autoregressive model as a NumPyro distribution.
use_directory_urls: false
exclude_docs: __pycache__/
extra_css: [wide.css]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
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
            separate_signature: true
            merge_init_into_class: true
            members: false
            heading_level: 3
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - Start:
      - A tour: index.md
      - How it works: concepts.md
      - From other libraries: translations.md
      - Examples: examples.md
  - Jobs:
      - Forecast a series: forecasts.md
      - Many series and their totals: totals.md
      - Compare models: arviz.md
      - Gaps and censored values: gaps.md
      - Behaviour and events: behaviour.md
      - Model a table: density.md
      - Latent series, priors and guides: numpyro.md
  - Guides:
      - Network, head and order: choosing.md
      - Trends, seasons and regimes: filters.md
      - Frames, panels and covariates: time-series.md
      - Training: training.md
      - Saving and loading: files.md
      - Sampling and constraints: sampling.md
      - The checks: checks.md
      - Your own network or head: extending.md
      - Flax and TFP: other-libraries.md
      - Many devices: devices.md
  - Reference:
      - API: api.md
      - Performance: performance.md
      - Accuracy: accuracy.md
      - Limits: limits.md
      - Architecture: architecture.md
      - Testing: testing.md
