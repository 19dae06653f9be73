# Copy this to .github/workflows/ in the repository that holds your adapter, in ./adapter.
# Set the repository variable LLMCONV_URL to git+ and the URL that you cloned llmconv from.
name: model
on: [push]

env:
  BASE: HuggingFaceTB/SmolLM2-135M-Instruct
  LLMCONV_URL: ${{ vars.LLMCONV_URL }}

jobs:
  checkpoint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$LLMCONV_URL"
      - run: llmconv golden --model-dir "$BASE" --adapter-dir ./adapter --output golden.safetensors
      - run: llmconv convert --model-dir "$BASE" --adapter-dir ./adapter
      - run: llmconv validate --golden golden.safetensors --checkpoint-dir trt_ckpt --report report.md
      - if: ${{ always() && hashFiles('report.md') != '' }}
        run: cat report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: checkpoint
          path: |
            golden.safetensors
            trt_ckpt

  engine:
    needs: checkpoint
    runs-on: [self-hosted, linux] # one with an NVIDIA GPU
    container:
      image: nvcr.io/nvidia/tensorrt-llm/release:1.2.1
      options: --gpus all --ipc host --ulimit memlock=-1 --ulimit stack=67108864
    defaults:
      run:
        shell: bash # the image finds TensorRT's libraries only through bash's start-up file
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: checkpoint
      - run: pip install "$LLMCONV_URL"
      - run: llmconv build --gather-context-logits --force --json > build.json
      - run: >-
          llmconv validate --golden golden.safetensors --engine-dir trt_engine
          --report report.md --report report.html
      - if: ${{ always() && hashFiles('report.md') != '' }}
        run: cat report.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: engine-report
          path: |
            report.html
            trt_engine/build.log
            trt_engine.build.log
      # To check a real deployment instead, pass its --url, and set OPENAI_API_KEY from a secret.
      - name: Serve the engine, and check the endpoint
        timeout-minutes: 30
        run: |
          serve=$(python3 -c 'import json; print(json.load(open("build.json"))["serve_command"])')
          setsid bash -c "$serve" > serve.log 2>&1 &
          server=$!
          trap 'kill -- "-$server" || true; tail -n 50 serve.log' EXIT
          until curl --silent --fail http://localhost:8000/health; do
            kill -0 "$server" # ends the step if the server has died
            sleep 5
          done
          llmconv validate --golden golden.safetensors --url http://localhost:8000 \
            --report endpoint.md || status=$?
          if [ -f endpoint.md ]; then cat endpoint.md >> "$GITHUB_STEP_SUMMARY"; fi
          exit "${status:-0}"
