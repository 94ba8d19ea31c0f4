site_name: agency
site_description: Async LLM agents that you can read, trust and run by the thousand.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [wide.css]
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            heading_level: 2
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2
nav:
  - index.md
  - tutorial.md
  - recipes.md
  - Building an agent:
      - agents.md
      - providers.md
      - tools.md
      - files.md
      - mcp.md
      - many-tools.md
      - output.md
      - memory.md
      - teams.md
      - people.md
      - code.md
      - shell.md
      - skills.md
      - browser.md
      - vectors.md
      - testing.md
  - Running it:
      - conversations.md
      - serving.md
      - wrappers.md
      - costs.md
      - log.md
      - spending.md
      - production.md
      - bulk.md
      - tables.md
      - evals.md
      - batches.md
      - durable.md
      - commands.md
  - Systems:
      - systems.md
      - react.md
      - tasks.md
      - programs.md
      - society.md
      - microagents.md
      - web.md
  - Background:
      - safety.md
      - performance.md
      - from-go.md
      - formats.md
      - architecture.md
      - changelog.md
  - Rules and limits:
      - reference/providers.md
      - reference/tools.md
      - reference/memory.md
      - reference/refusals.md
      - reference/code.md
      - reference/costs.md
      - reference/prompt-cache.md
      - reference/production.md
      - reference/map.md
      - reference/batches.md
      - reference/durable.md
      - reference/commands.md
      - reference/programs.md
  - API reference:
      - api/agent.md
      - api/vocabulary.md
      - api/providers.md
      - api/wrappers.md
      - api/memory.md
      - api/vectors.md
      - api/tools.md
      - api/tables.md
      - api/evals.md
      - api/serving.md
      - api/temporal.md
      - api/systems.md
      - api/testing.md
