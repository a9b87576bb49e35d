# A GitHub Actions workflow for a project that uses gdrkit. Copy it to .github/workflows/gdrkit.yml.
# It needs no GPU and no NIC.
name: gdrkit

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  # Your tests on the simulator. A race, a hang or a leak fails them, and prints the seed that replays it.
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: cargo test --workspace

  # Simulated benchmarks against a run file in your repository, which this command makes and renews:
  #   gdrkit bench --sim h100-ndr --json gdrkit-base.json
  bench:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      # Set the repository variable GDRKIT_GIT to where you got gdrkit.
      - run: cargo install --locked --git "$GDRKIT_GIT" gdrkit-bench
        env:
          GDRKIT_GIT: ${{ vars.GDRKIT_GIT }}
      - run: gdrkit bench --sim h100-ndr --json new.json --html report.html
      - run: gdrkit compare gdrkit-base.json new.json --html comparison.html --markdown - >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gdrkit-report
          path: |
            new.json
            report.html
            comparison.html
