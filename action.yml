name: tracerec
description: Analyze the trace of a PyTorch job, and annotate the faulty lines. Needs no torch.

inputs:
  artifact:
    description: The name of an artifact of this workflow run that holds the traces.
  path:
    description: Traces, folders or zips to read instead of an artifact, one on each line.
  each:
    description: Judge several unrelated runs, one by one.
    default: "false"
  fail-on:
    description: The least severity that fails the step (error, warning, note), or never.
  allow-incomplete:
    description: Pass an incomplete trace that has no finding.
    default: "false"
  baseline:
    description: A file of known findings to leave out.
  select:
    description: Report only these rules or families, separated by commas.
  ignore:
    description: Leave out these rules or families, separated by commas.
  user-code:
    description: Installed packages that count as your own code, separated by commas.
  reports:
    description: The folder for report.html, report.md, report.sarif and junit.xml.
    default: tracerec-reports

# Expressions are pasted into a script before the shell reads it, so they appear only under `env`.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: "3.11"
        update-environment: false

    - id: install
      name: Install tracerec
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      # -I, or a venv.py or pip.py in the checkout would run instead.
      run: |
        scratch=$(mktemp -d "$RUNNER_TEMP/tracerec.XXXXXX")
        "$PYTHON" -I -m venv "$scratch/venv"
        "$scratch/venv/bin/python" -I -m pip install --quiet "$GITHUB_ACTION_PATH"
        echo "scratch=$scratch" >> "$GITHUB_OUTPUT"

    - if: inputs.artifact != ''
      uses: actions/download-artifact@v8
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.install.outputs.scratch }}/artifact

    - id: analyze
      name: Analyze the trace
      shell: bash
      env:
        SCRATCH: ${{ steps.install.outputs.scratch }}
        ARTIFACT: ${{ inputs.artifact }}
        PATHS: ${{ inputs.path }}
        EACH: ${{ inputs.each }}
        FAIL_ON: ${{ inputs.fail-on }}
        ALLOW_INCOMPLETE: ${{ inputs.allow-incomplete }}
        BASELINE: ${{ inputs.baseline }}
        SELECT: ${{ inputs.select }}
        IGNORE: ${{ inputs.ignore }}
        USER_CODE: ${{ inputs.user-code }}
        REPORTS: ${{ inputs.reports }}
      run: |
        refuse() { echo "::error title=tracerec::$1"; exit 2; }
        traces=() options=()
        switch() {
          case $2 in
            true) options+=("--$1") ;;
            false | "") ;;
            *) refuse "the input $1 must be true or false" ;;
          esac
        }
        option() { if [ -n "$2" ]; then options+=("--$1=$2"); fi; }

        if [ -n "$ARTIFACT" ]; then traces+=("$SCRATCH/artifact"); fi
        while IFS= read -r trace; do
          if [ -n "$trace" ]; then traces+=("$trace"); fi
        done <<< "$PATHS"
        if [ ${#traces[@]} = 0 ]; then refuse "no trace to analyze; set the input artifact or path"; fi

        switch each "$EACH"
        switch allow-incomplete "$ALLOW_INCOMPLETE"
        option fail-on "$FAIL_ON"
        option baseline "$BASELINE"
        option select "$SELECT"
        option ignore "$IGNORE"
        IFS=", " read -ra packages <<< "${USER_CODE//$'\n'/,}"
        for package in "${packages[@]}"; do option user-code "$package"; done

        REPORTS=${REPORTS:-tracerec-reports}
        # An earlier use in this job must not speak for this one.
        rm -f -- "$REPORTS"/{report.html,report.md,report.sarif,junit.xml}
        status=0
        "$SCRATCH/venv/bin/tracerec" analyze "${options[@]}" --format github \
          --format "html=$REPORTS/report.html" --format "markdown=$REPORTS/report.md" \
          --format "sarif=$REPORTS/report.sarif" --format "junit=$REPORTS/junit.xml" \
          -- "${traces[@]}" || status=$?

        if [ ! -f "$REPORTS/report.md" ]; then refuse "the trace could not be analyzed; the log says why"; fi
        cat -- "$REPORTS/report.md" >> "$GITHUB_STEP_SUMMARY"
        exit "$status"
