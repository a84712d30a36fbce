name: smoke training
on: [pull_request]
permissions:
  contents: read

jobs:
  train:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt git+https://github.com/OWNER/tracerec@REF
      - run: tracerec run --timeout 300 -o traces/smoke.zst -- python train.py
      - if: ${{ !cancelled() }} # a failed job's trace is the one you want
        uses: actions/upload-artifact@v7
        with:
          name: traces
          path: traces/

  analyze:
    needs: train
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: OWNER/tracerec@REF
        with:
          artifact: traces
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: tracerec-reports
          path: tracerec-reports/
