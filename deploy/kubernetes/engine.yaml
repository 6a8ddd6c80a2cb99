# vLLM's flags for this model. Those that the bridge needs are in statefulset.yaml.
max-model-len: 32768
tensor-parallel-size: 1 # ask for as many nvidia.com/gpu in statefulset.yaml
enable-return-routed-experts: true # a start-up error on a dense model
