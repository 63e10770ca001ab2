# Copy this to .github/workflows/pipelines.yml. branches-and-ci.md explains it.
name: pipelines

on: pull_request

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    env:
      PIPELINES_ENV: ci # the [env.ci] overlay in pipelines.toml
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # --changed-since needs the base branch
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # List dagster-sql-pipelines there, with the extras for your engines.
      - run: pip install -r requirements.txt
      - run: pipelines prepare

      # With exec, the signal that cancels a job reaches the command, which then drops its schemas.
      - run: exec pipelines ci --changed-since "origin/$GITHUB_BASE_REF" --junit junit.xml
        env: # the variables that [env.ci] refers to
          WAREHOUSE_PASSWORD: ${{ secrets.WAREHOUSE_PASSWORD }}
      - if: cancelled() # the runner may have killed it before it had finished
        run: pipelines clean --yes
        env:
          WAREHOUSE_PASSWORD: ${{ secrets.WAREHOUSE_PASSWORD }}

      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: junit
          path: junit.xml
