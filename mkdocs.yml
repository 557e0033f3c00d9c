# The manual as a site. `make docs` builds it with Zensical.
site_name: nextbest
use_directory_urls: false  # so that the pages also open from a disk

theme:
  font: false  # nothing is fetched from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav:
  - README.md
  - Lesson:
      - lesson/first-policy.md
  - Guides:
      - guides/logs.md
      - guides/verdict.md
      - guides/limits.md
      - guides/campaigns.md
      - guides/service.md
      - guides/sign-off.md
      - guides/effects.md
      - guides/steps.md
      - guides/actions.md
      - guides/large-logs.md
      - guides/own-code.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/settings.md
      - reference/data.md
      - reference/outputs.md
      - reference/operations.md
      - reference/glossary.md
  - Methods:
      - methods/verdict.md
      - methods/checks.md
      - methods/learners.md
      - methods/limits.md
      - figures.md
  - Contributing:
      - contributing/architecture.md
      - contributing/scoreboard.md
