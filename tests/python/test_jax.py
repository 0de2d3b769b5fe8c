"""JAX's keys. JAX starts threads, so it stays out of this process, which forks."""

import json
import runpy
import subprocess
import sys

from harness import ROOT

REFERENCE = runpy.run_path(str(ROOT / "tests/data/derivation.py"))
SCRIPT = """
import json, jax, seedbank

def data(key):
    return jax.random.key_data(key).tolist()

streams, seen = seedbank.Streams(1), {}
for later in range(10**6):
    earlier = seen.setdefault(seedbank.derive(1, "jax", "step", later).seed % 2**32, later)
    if earlier != later:
        break
pair = [seedbank.derive(1, "jax", "step", it).seed for it in (earlier, later)]
draw = jax.jit(lambda key: jax.random.bits(key, [2]))
found = {
    "from seeds": [draw(jax.random.key(it)).tolist() for it in pair],
    "from paths": [draw(streams.jax_key("step", it)).tolist() for it in (earlier, later)],
    "default": data(streams.jax_key("step", 7)),
    "rbg": data(streams.jax_key("step", 7, impl="rbg")),
}
try:
    jax.jit(lambda step: streams.jax_key("step", step))(1)
except (TypeError, ValueError) as error:
    found["traced"] = str(error)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_prng_impl", "unsafe_rbg")
found["configured"] = data(streams.jax_key("step", 7))
print(json.dumps(found))
"""


def test_a_key_has_the_full_width_of_its_implementation():
    found = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT]))
    assert found["from seeds"][0] == found["from seeds"][1]
    assert found["from paths"][0] != found["from paths"][1]
    words = REFERENCE["engines"](REFERENCE["derive"](1, "jax", ["step", 7], 32))[0]
    assert found["default"] == words[1:3] and found["rbg"] == found["configured"] == words[1:5]
    assert "traced array" in found["traced"]
