# `nox -s docs` builds the manual. It fetches nothing, and neither do its pages.
site_name: rl-layers
site_description: Reinforcement learning for PyTorch in seven layers
site_dir: build/manual
use_directory_urls: false
hooks: [scripts/mkdocs_hooks.py]
extra_css: [assets/manual.css]
extra: {generator: false}

theme:
  name: material
  font: false
  icon: {logo: material/layers-triple}
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: indigo
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: indigo
      toggle: {icon: material/weather-sunny, name: Switch to light}
  features:
    - content.code.copy
    - navigation.footer
    - navigation.prune
    - navigation.tabs
    - navigation.tabs.sticky
    - search.highlight
    - toc.follow

markdown_extensions:
  - attr_list
  - md_in_html
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warnings: false}
            docstring_section_style: list
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

# A page that is not in `nav` is built, and found by links and by search. A broken link fails the build.
validation:
  nav: {omitted_files: info}
  links: {absolute_links: warn, anchors: warn, unrecognized_links: warn}
not_in_nav: /source/

nav:
  - Start:
      - Overview: index.md
      - Installing: install.md
      - Tutorial: tutorial.md
      - A week on your own task: tutorial-reach.md
      - Examples: examples.md
      - Coming from other libraries: coming-from.md
      - Coming from Stable-Baselines3: stable-baselines3.md
      - Coming from TRL: coming-from-trl.md
  - Guides:
      - Train an agent:
          - Train, resume and evaluate: training.md
          - Choose an algorithm: algorithms.md
          - Measure and shape an env: shaping.md
          - Read observations: observations.md
          - Log, plot and film: run-tools.md
          - Find out why nothing is learned: doctor.md
          - Deploy a policy: export.md
          - Compare and search settings: sweeps.md
          - Tune by evolution: evolution.md
      - Bring your own:
          - Env or algorithm: extending.md
          - Network: own-network.md
      - Other kinds of task:
          - Offline and imitation: offline.md
          - Several agents: multi-agent.md
          - World models and planning: world-models.md
          - Tree search: search.md
          - Bandits: bandits.md
      - Language models:
          - Post-training: language-models.md
          - Tasks and rewards: language-tasks.md
          - Tools and envs: language-tools.md
          - Large models: language-sizes.md
          - Coming from TRL: coming-from-trl.md
      - Scale up:
          - Make training fast: capture.md
          - GPUs: gpu.md
          - Clusters: clusters.md
      - Envs and collection:
          - Step and batch envs: envs.md
          - Connect a simulator: simulators.md
          - Native and probe envs: native-envs.md
          - Transform an env: transforms.md
          - Describe data with specs: specs.md
          - Collect rollouts: collectors.md
      - Replay and datasets:
          - Store and sample steps: buffers.md
          - Save and share a buffer: buffers-storage.md
          - Read datasets: datasets.md
          - Maps and trees: buffers-search.md
      - Losses and networks:
          - Compute returns and losses: objectives.md
          - Build networks: networks.md
  - Reference:
      - Commands: reference/commands.md
      - Settings: reference/settings.md
      - API: reference/api.md
      - Stored formats: formats.md
  - Evidence:
      - Learning results: results.md
      - Training speed: performance.md
      - Replay speed and memory: buffers-performance.md
      - Envs, collectors and returns: layers-performance.md
  - The project:
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Releasing: releasing.md
