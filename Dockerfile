# llmconv on NVIDIA's TensorRT-LLM image. This file has not yet been built or run.
#   docker build -t llmconv .
#   docker run --rm --gpus all --ipc host --ulimit memlock=-1 --ulimit stack=67108864 \
#     -v "$PWD:/data" llmconv llmconv run recipe.yaml
ARG TRTLLM_VERSION=1.2.1
FROM nvcr.io/nvidia/tensorrt-llm/release:${TRTLLM_VERSION}

# The image sets this only in bash's start-up file, which `sh` and a plain command never read.
ENV LD_LIBRARY_PATH=/usr/local/tensorrt/lib:${LD_LIBRARY_PATH}

COPY . /opt/llmconv
RUN pip install --no-cache-dir /opt/llmconv
WORKDIR /data
CMD ["llmconv", "doctor"]
