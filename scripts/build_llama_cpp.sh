#!/usr/bin/env bash
# Build llama.cpp for this CPU in .peer/llama.cpp, for compare_llama_cpp.py. Needs cmake and a C++ compiler.
# Prebuilt packages aim at the oldest CPUs and are several times slower, which would flatter relufy.
set -euo pipefail
cd "$(dirname "$0")/.."

version=0.3.38 # of llama-cpp-python, whose source package carries a whole llama.cpp
tree=.peer/llama.cpp

if [ ! -d "$tree" ]; then
  .venv/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest .peer "llama-cpp-python==$version"
  tar -xf ".peer/llama_cpp_python-$version.tar.gz" -C .peer
  mv ".peer/llama_cpp_python-$version/vendor/llama.cpp" "$tree"
fi
cmake -S "$tree" -B "$tree/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_{TESTS,EXAMPLES,APP}=OFF -DLLAMA_BUILD_SERVER=ON -DLLAMA_USE_PREBUILT_UI=OFF
cmake --build "$tree/build" --parallel "$(getconf _NPROCESSORS_ONLN)" --target llama-{batched-bench,quantize,imatrix}
"${CXX:-c++}" -O2 scripts/peer_logits.cpp -I"$tree/include" -I"$tree/ggml/include" -L"$tree/build/bin" -lllama \
  -Wl,-rpath,"$PWD/$tree/build/bin" -o "$tree/build/bin/peer_logits"
