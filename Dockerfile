# llmconv on NVIDIA's TensorRT-LLM image. This file has not yet been built or run.
#   docker build -t llmconv .
#   docker run --rm --gpus all --ipc host --ulimit memlock=-1 --ulimit stack=67108864 \
#     -v "$PWD:/data" llmconv llmconv run recipe.yaml
ARG TRTLLM_VERSION=1.2.1
FROM nvcr.io/nvidia/tensorrt-llm/release:${TRTLLM_VERSION}

COPY . /opt/llmconv
RUN pip install --no-cache-dir /opt/llmconv
WORKDIR /data
CMD ["llmconv", "doctor"]
