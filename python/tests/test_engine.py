"""`--engine hasten` and `hasten.install()`."""

import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import hasten
import pytest
import torch

CHECKS = (Path(__file__).parent / "workers/engine_checks.py").read_text().count("\ndef check_")
LAUNCH = [sys.executable, "-m", "hasten", "launch", "--cpu", "--num_processes=1", "--engine=hasten"]


def run(*command: object, **options: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400, check=False, **options)


@pytest.fixture(scope="module")
def accelerates_state(launch: Callable[..., str], tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("theirs")
    launch(2, "none", "accelerates_state.py", folder)
    return folder


@pytest.mark.parametrize("sharding", ["none", "full", pytest.param("gradients", marks=pytest.mark.long)])
def test_every_check_passes(launch: Callable[..., str], accelerates_state: Path, tmp_path: Path, sharding: str) -> None:
    shutil.copytree(accelerates_state, tmp_path / "theirs")
    output = launch(2, sharding, "engine_checks.py", tmp_path, sharding, flags=("--engine=hasten",))
    assert output.count("passed check_") == CHECKS


def test_accelerates_state_loads_on_one_process_and_runs_no_code(accelerates_state: Path, tmp_path: Path) -> None:
    class Marks:
        def __reduce__(self) -> object:
            return Path.touch, (tmp_path / "ran",)

    sys.path.insert(0, str(Path(__file__).parent / "workers"))
    from accelerates_state import make_training

    accelerator, folder = hasten.Accelerator(), shutil.copytree(accelerates_state, tmp_path / "theirs")
    model, optimizer, _, counter = make_training(accelerator)
    untrained = model[0].weight.clone()
    for save in (lambda file: torch.save(Marks(), file), lambda file: file.write_bytes(pickle.dumps(Marks(), 2))):
        save(folder / "custom_checkpoint_0.pkl")
        with pytest.raises(ValueError, match=r"custom_checkpoint_0\.pkl .* without running code"):
            accelerator.load_state(folder)
    assert not (tmp_path / "ran").exists()
    assert torch.equal(model[0].weight, untrained)
    accelerator.load_state(accelerates_state)
    assert (counter.n_averaged, optimizer.state[model[0].weight]["step"]) == (3, 3)
    assert not torch.equal(model[0].weight, untrained)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.bin", "random_states_0.pkl"])
def test_a_file_of_accelerates_state_that_is_cut_short_is_named(
    accelerates_state: Path, tmp_path: Path, name: str
) -> None:
    sys.path.insert(0, str(Path(__file__).parent / "workers"))
    from accelerates_state import make_training

    accelerator, folder = hasten.Accelerator(), shutil.copytree(accelerates_state, tmp_path / "theirs")
    make_training(accelerator)
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    with pytest.raises(ValueError, match=name):
        accelerator.load_state(folder)


def test_a_deepspeed_config_that_is_not_json_is_named(tmp_path: Path) -> None:
    (tmp_path / "zero.json").write_text('{"gradient_clipping": 1,}')
    with pytest.raises(ValueError, match=r"zero\.json is not JSON: .* line 1"):
        hasten.DeepSpeedPlugin(str(tmp_path / "zero.json"))


def test_a_state_that_accelerate_has_saved_over_is_refused(accelerates_state: Path, tmp_path: Path) -> None:
    accelerator = hasten.Accelerator()
    accelerator.prepare(torch.nn.Linear(2, 2))
    accelerator.save_state(tmp_path)
    shutil.copy(accelerates_state / "random_states_0.pkl", tmp_path)
    later = (tmp_path / "random_states_0.pkl").stat().st_mtime + 60
    os.utime(tmp_path / "random_states_0.pkl", (later, later))
    with pytest.raises(ValueError, match="a newer one of accelerate's"):
        accelerator.load_state(tmp_path)


@pytest.mark.usefixtures("launch")
@pytest.mark.parametrize("program", [["folder/show.py"], ["-m", "folder.show"], ["show"]])
def test_a_program_starts_as_it_would_without_the_flag(tmp_path: Path, program: list[str]) -> None:
    (tmp_path / "folder").mkdir()
    source = "import sys\nprint(__name__, sys.argv, __file__, sys.path[0], 'torch' in sys.modules)\n"
    (tmp_path / "folder/show.py").write_text(source)
    (tmp_path / "folder/show").write_text(f"#!{sys.executable}\n{source}")
    (tmp_path / "folder/show").chmod(0o755)
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": f"{tmp_path}/folder:{os.environ['PATH']}"}}
    found, expected = (run(*start, *program, "-m", "two words", **options) for start in (LAUNCH, LAUNCH[:-1]))
    assert found.stdout == expected.stdout, found.stderr
    assert found.stdout.startswith("__main__ [") and found.stdout.endswith("False\n")


def test_a_library_may_be_half_imported_when_it_imports_accelerate(tmp_path: Path) -> None:
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/trainer_callback.py").write_text(
        "import accelerate\nclass CallbackHandler:\n    def call_event(self): ...\n"
    )
    (tmp_path / "script.py").write_text(
        "from transformers.trainer_callback import CallbackHandler\nassert CallbackHandler.call_event.__wrapped__\n"
    )
    done = run(sys.executable, "-m", "hasten.compat", tmp_path / "script.py")
    assert done.returncode == 0, done.stderr


@pytest.mark.usefixtures("launch")
def test_the_flag_needs_python_and_the_package(tmp_path: Path) -> None:
    done = run(*LAUNCH, "true")
    assert (done.returncode, "needs a Python script" in done.stderr) == (2, True)
    done = run(*LAUNCH, __file__, env=os.environ | {"PYTHON_EXEC": shutil.which("false")})
    assert (done.returncode, "needs hasten's Python package" in done.stderr) == (2, True)


@pytest.mark.usefixtures("launch")
@pytest.mark.parametrize("release", ["0.34.2", "1.17.0"])
def test_another_release_is_refused_by_name(tmp_path: Path, release: str) -> None:
    (tmp_path / "accelerate.py").write_text(f"__version__ = '{release}'")
    (tmp_path / "script.py").write_text("import accelerate")
    for command in ([*LAUNCH, "script.py"], [sys.executable, "-c", "import hasten; hasten.install()"]):
        done = run(*command, cwd=tmp_path)
        assert done.returncode == 1
        assert f"cannot serve accelerate {release}" in done.stderr


def test_install_reaches_earlier_imports_and_forked_workers(tmp_path: Path) -> None:
    source = """
import hasten, pytest, sys, torch
from accelerate import Accelerator, PartialState, notebook_launcher
assert Accelerator is not hasten.Accelerator
PartialState()
with pytest.raises(RuntimeError, match="comes too late"):
    hasten.install()
PartialState._reset_state()
hasten.install()
hasten.install()
assert Accelerator is hasten.Accelerator is sys.modules["accelerate"].Accelerator
assert Accelerator().num_processes == 1

def work(word):
    accelerator = Accelerator()
    accelerator.print(word, accelerator.gather(torch.tensor([accelerator.process_index])).tolist(), flush=True)
    assert accelerator.mixed_precision == "bf16" or accelerator.is_main_process, "this rank gives up"

notebook_launcher(work, ("ranks",), num_processes=2, mixed_precision="bf16")
with pytest.raises(Exception, match="this rank gives up|rank 1"):
    notebook_launcher(work, ("again",), num_processes=2)
"""
    done = run(sys.executable, "-c", source, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "ranks [0, 1]\nagain [0, 1]\n"), done.stderr


def test_unwrap_model_takes_off_data_parallel() -> None:
    accelerator, model = hasten.Accelerator(), torch.nn.Linear(2, 2)
    assert accelerator.unwrap_model(torch.nn.DataParallel(model)) is model
    compiled = torch.compile(torch.nn.DataParallel(model))
    assert accelerator.unwrap_model(compiled, keep_torch_compile=False) is model
    assert accelerator.unwrap_model(compiled)._orig_mod is model
