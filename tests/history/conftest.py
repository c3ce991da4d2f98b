import pytest

from tests import models


def widened(width, seed=0):
    """On the fake clock, its time grows with its width."""
    return models.mlp((32, width, 16), seed=seed)


@pytest.fixture
def graph(repo, clock):
    """A repository whose main branch has a recorded model."""
    clock.seconds = lambda spec: 1e-5 * _width(spec.model)
    repo.of_a_graph().record_or_copy()
    return repo


def _width(path):
    import onnx

    return max(max(each.dims, default=0) for each in onnx.load(path, load_external_data=False).graph.initializer)


def accept(repo, width, message="A change"):
    repo.project.save(widened(width))
    repo.project.record()
    return repo.commit(message=message)


def move_below_the_top(repo, monkeypatch):
    (repo.path / "service").mkdir()
    for name in ("pyproject.toml", "test_it.py", "model.onnx", "baselines"):
        repo.git("mv", name, f"service/{name}")
    repo.project.path = repo.path / "service"
    monkeypatch.chdir(repo.project.path)
    return repo.commit()


def clone_shallowly(repo, folder, monkeypatch):
    repo.git("clone", "--quiet", "--depth=1", "--no-single-branch", repo.path.as_uri(), str(folder))
    repo.project.path = folder
    monkeypatch.chdir(folder)
