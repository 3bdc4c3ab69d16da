from pathlib import Path


def test_pure_functions_work_under_pmap_and_shard_map(run_python):
    script_path = Path(__file__).with_name("multi_device_checks.py")
    output = run_python(script_path, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert output == "checked on 2 devices\n"
