"""Sets SGLang up for this CPU, in an environment that also sees this interpreter's packages.

    python tests/hosts/setup_sglang.py DIRECTORY

Its wheel is used as published, but on this project's torch, and with only those of its requirements
that serving text takes. sglang_stand_ins.py takes the place of the compiled ones.
"""

import shutil
import sys
from pathlib import Path

from environment import create, install_forerun, pip

VERSION = "1.0.1"
REQUIREMENTS = """
    aiohttp anthropic apache-tvm-ffi==0.1.11 blake3 dill einops fastapi gguf IPython jsonschema
    meteorjson<4 msgspec openai==2.8.0 openai-harmony==0.0.4 partial_json_parser prometheus-client
    pybase64 python-multipart pyzmq requests sentencepiece==0.2.1 setproctitle soundfile tiktoken
    tokenizers==0.23.2 transformers==5.19.0 uvicorn uvloop xgrammar==0.2.9 zstandard
"""
# SGLang imports every model that it knows at start-up, unless it is told not to.
MODELS = {"llama", "gemma2", "transformers"}

# Every process of the environment starts with these. SGLang then looks for no address of its own.
VARIABLES = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_COMPILE_DISABLE": "1",
    # The project's huggingface_hub names a plug-in that the older one here lacks.
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


def main(home):
    packages = create(home)
    if not (packages / f"sglang-{VERSION}.dist-info").exists():
        pip(home, "install", *REQUIREMENTS.split())
        pip(home, "install", "--no-deps", f"sglang=={VERSION}")
    others = {path.stem for path in packages.glob("sglang/srt/models/*.py")} - MODELS
    variables = VARIABLES | {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(sorted(others))}
    shutil.copy(Path(__file__).with_name("sglang_stand_ins.py"), packages)
    start = f"import os, sglang_stand_ins; os.environ.update({variables})\n"
    (packages / "sglang.pth").write_text(start)
    install_forerun(home)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
