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
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: checkpoint
      - run: pip install "$LLMCONV_URL"
      - run: llmconv build --gather-context-logits --force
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
