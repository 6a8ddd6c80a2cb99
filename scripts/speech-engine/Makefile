# The CPU engine's recipe, with the kernels and flags of the older vLLM that vllm-omni runs on.
# scripts/build-speech-engine runs this in a folder that links to torch and to Python's headers.
CSRC = ../source/csrc
VPATH = $(CSRC)/cpu:$(CSRC)/cpu/sgl-kernels
CXXFLAGS = -std=gnu++20 -O1 -w -fmax-errors=3 -fPIC -fopenmp -mf16c -mavx2 -DNDEBUG \
	-DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C -DPy_LIMITED_API=3 \
	-I$(CSRC)/cpu -I$(CSRC) -isystem torch/include -isystem torch/include/torch/csrc/api/include -isystem python
UNITS = cpu_attn bindings cpu_fused_moe fla mamba_cpu utils spec_decode_utils cpu_isa sampling_kernels \
	activation layernorm mla_decode pos_encoding dynamic_4bit_int_moe_cpu

_C.abi3.so: $(UNITS:=.o)
	g++ -shared -fopenmp -o $@ $^ -Ltorch/lib -ltorch -ltorch_cpu -lc10

%.o: %.cpp pch.h.gch
	g++ $(CXXFLAGS) -include pch.h -c $< -o $@

# Leave out the block that registers oneDNN's ops.
bindings.cpp: torch_bindings.cpp
	sed '\|^  // Quantization$$|,/#endif/d' $< > $@

pch.h.gch:
	echo '#include <torch/all.h>' > pch.h
	g++ $(CXXFLAGS) -x c++-header pch.h -o $@
