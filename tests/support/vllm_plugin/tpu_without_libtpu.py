"""A platform plugin that lets vllm-tpu be tested where libtpu is not installed.

On a CPU, vLLM needs libtpu only to recognise its platform. With this folder on the path, it finds
the entry point in the `.dist-info` folder instead.
"""


def platform():
    return "vllm.platforms.tpu.TpuPlatform"
