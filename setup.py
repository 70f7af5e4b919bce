from setuptools import find_packages, setup

# Where NVIDIA publishes wheels of TensorRT-RTX. Other machines bring standard TensorRT.
HAS_RTX = (
    "(sys_platform == 'linux' and platform_machine == 'x86_64')"
    " or (sys_platform == 'win32' and platform_machine == 'AMD64')"
)
ON_LINUX = "sys_platform == 'linux' and platform_machine == 'x86_64'"

setup(
    name="trt-converter",
    version="0.1.0",
    description="Convert PyTorch models to checked TensorRT engines, with or without a GPU",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["converter*"]), "trt_plugins", "trt_plugins.vision"],
    package_dir={"trt_plugins": "plugins"},
    package_data={"converter": ["py.typed"]},
    install_requires=[
        "numpy>=1.24",
        "safetensors>=0.4",
        "torch>=2.11,<2.15",
        "tqdm>=4.60",
        f"tensorrt-rtx>=1.7; {HAS_RTX}",
    ],
    extras_require={
        # Standard TensorRT, by the CUDA version of the driver.
        "cu12": ["tensorrt-cu12>=10.3,<12"],
        "cu13": ["tensorrt-cu13>=10.13,<12"],
        # Its bindings alone, for the tests of plugins where there is no GPU. They collide with those of cu12.
        "bindings": [f"tensorrt-cu13-bindings; {ON_LINUX}", f"tensorrt-lean-cu13-libs; {ON_LINUX}"],
        "onnx": ["onnx>=1.16", "onnxruntime>=1.18"],
        "pycuda": ["pycuda>=2024.1"],
        "vision": ["torchvision"],
        "test": [
            "compressed-tensors",
            "diffusers",
            "expecttest",
            "hypothesis",
            "import-linter>=2.6",
            "matplotlib",
            "mypy",
            "nvidia-modelopt",
            "onnx",
            "onnxruntime",
            "onnxscript",
            "peft",
            "pytest",
            "pytest-xdist",
            "ruff",
            "scikit-image",
            "scipy",
            "sentence-transformers",
            "timm",
            "torchao>=0.18",
            "torchvision",
            "transformers",
        ],
    },
    entry_points={
        "console_scripts": ["to-trt = converter.cli:main"],
        "torch_dynamo_backends": ["to_trt = converter.api.compile:backend"],
        "trt_converter.rules": [
            "torchvision = trt_plugins.vision",
            "transformers.models.jetmoe.modeling_jetmoe = trt_plugins.jetmoe",
            "transformers.integrations.moe = trt_plugins.experts",
            *(
                f"transformers.models.{family}.modeling_{family} = trt_plugins.mamba"
                for family in ("mamba", "falcon_mamba", "jamba", "zamba")
            ),
        ],
    },
)
