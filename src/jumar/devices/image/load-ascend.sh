# Loads the CANN and ATB environments, once: a child shell inherits them.
if [ -n "${BASH_VERSION:-}" ] && [ -z "${JUMAR_ASCEND_LOADED:-}" ]; then
    export JUMAR_ASCEND_LOADED=1
    source /usr/local/Ascend/ascend-toolkit/set_env.sh
    # Told the ABI, the script doesn't import torch to ask for it.
    source /usr/local/Ascend/nnal/atb/set_env.sh --cxx_abi=1
fi
