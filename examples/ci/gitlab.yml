smoke-training:
  image: python:3.11
  script:
    - pip install -r requirements.txt git+https://github.com/OWNER/tracerec@REF
    - tracerec run --timeout 300 -o traces/smoke.zst -- python train.py || status=$?
    - tracerec analyze traces/ --format text --format html=report.html
      --format gitlab=code-quality.json --format junit=junit.xml
    - exit "${status:-0}"
  artifacts:
    when: always
    paths: [traces/, report.html]
    reports:
      codequality: code-quality.json
      junit: junit.xml
