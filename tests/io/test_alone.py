"""Files that open by themselves, and refuse a `like` that would change their meaning."""

import json
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import Laplace, Normal, constraints, transforms
from scipy import stats

import ardist
from ardist import AutoregressiveDistribution, filters, heads, networks
from ardist._io import files, parts
from tests.catalog import FIXTURES, NETWORKS, Dense, ar1, build, weights

OWN_CODE = {"module", "Window", "Recurrent", "Shifted"}
X = np.array([1, 2, 1, 2])
CHAIN = transforms.ComposeTransform(
    [
        transforms.IdentityTransform(),
        transforms.SigmoidTransform(),
        transforms.SoftplusTransform().inv,
        transforms.ExpTransform(),
        transforms.PowerTransform(0.5),
        transforms.AffineTransform(0.5, np.arange(2.0, 6.0), constraints.positive),
    ]
)


def with_every_head():
    columns = [
        heads.Discretized([-np.inf, 0, 3, np.inf]),
        heads.ZeroInflated(heads.NegativeBinomial(2.0)),
        heads.DiscretizedLogisticMixture(2, 3),
        heads.StudentT(4.0),
    ]
    head = heads.PerPosition(columns)
    network = networks.MADE(4, head.num_params, width=4, depth=1, key=jax.random.key(0))
    return AutoregressiveDistribution(networks.Reordered(network, range(4)), head, 4)


MODELS = {
    name: lambda name=name, case=case: build(name, case.heads[0], 4, before=2, inputs=True)
    for name, case in NETWORKS.items()
    if name not in OWN_CODE
}
MODELS |= {
    "heads": with_every_head,
    "Spline": lambda: build("AnyOrder", "Spline", 4, order=[2, 0, 3, 1], observed=X > 1),
    "transforms": lambda: ar1(0.5, transform=CHAIN),
    "tempered": lambda: build("Markov", "Categorical", 4, 2).tempered(0.7, top_k=3),
    "ragged": lambda: ar1([0.5, 0.2], prefix=[1, 2], lengths=[4, 2], prefix_lengths=[1, 2]),
    "own start": lambda: ar1(0.5).replace(network=networks.Shifted(jnp.sqrt, 3)),
    "window": lambda: ar1(0.5).replace(network=networks.Window(jnp.tanh, 1)),
    "vmapped": lambda: jax.vmap(lambda w: ar1(0).replace(network=networks.Shifted(jnp.log, w)))(
        jnp.array([1.0, 2.0])
    ).expand((3, 2)),
}


def with_amounts():
    columns = [heads.Hurdle(heads.Gamma()), heads.LogNormal(0.5), heads.Gamma(2.0), heads.Poisson()]
    network = networks.MADE(4, 3, width=4, depth=1, key=jax.random.key(0))
    return AutoregressiveDistribution(network, heads.PerPosition(columns), 4)


def of_a_frame():
    columns = {"a": ["x", "y"], "b": [0, 7], "c": [0.5, 2.5]}
    frame = pd.DataFrame(columns).assign(d=pd.cut([1, 2], 3))
    frame = pd.concat([frame, frame.assign(a="z", d=pd.cut([1.5, 1, 2], 3)[:2])])
    return ardist.tabular(jax.random.key(0), frame, width=4)


SINCE_FORMAT_3 = {
    "amounts": with_amounts,
    "tabular": of_a_frame,
    "constrained": lambda: (
        build("Markov", "Categorical", 4, stop_token=0)
        .constrained([[0, 1, 0], [1, -1, 0]], [True, False])
        .tempered(min_p=0.01)
    ),
    "BoxCox": lambda: ar1(0.5, transform=ardist.transforms.BoxCox(0.3)),
    "hold back": lambda: ar1(0, prefix=[5]).replace(
        network=networks.GARCH(0.1, 0.1, 0.8, networks.AR([0.5], 1)), head=heads.Gaussian()
    ),
}
SINCE_FORMAT_3 |= {name: MODELS[name] for name in ("ETS", "ETS(mul)", "DCC")}
SINCE_FORMAT_3["vector t"] = lambda: build("DCC", "MultivariateStudentT", 4)


def with_a_joint_head():
    head = heads.Joint(heads.Gamma(2.0), heads.Poisson())
    network = networks.VAR(weights(1, 2, 2))
    return AutoregressiveDistribution(network, head, (4, 2), scored=X > 1)


def of_a_bounded_frame():
    frame = pd.DataFrame({"a": [0.5, 1.5, 2.5], "b": [0.1, 2.2, 2.4], "c": [0, 5, 3]})
    options = {"bounds": {"a": (0, 3)}, "context": [[10.0], [20], [40]]}
    return ardist.tabular(jax.random.key(0), frame, width=4, **options)


SINCE_FORMAT_4 = {
    "Joint": with_a_joint_head,
    "Markov(lags)": MODELS["Markov(lags)"],
    "Markov batch": lambda: build("Markov", "Categorical", 4, stop_token=[0]).replace(
        network=networks.Markov(weights(2, 3, 3), lags=1)
    ),
    "bounded table": of_a_bounded_frame,
}
MODELS |= SINCE_FORMAT_3 | SINCE_FORMAT_4


def score(d):
    x = np.resize(X, d.event_shape)
    return d.log_prob(x if d.support(x).all() else x - 1)


def record(*names):
    """Writes the fixtures of new parts. Never write an old one again."""
    path = FIXTURES / f"format_{files.FORMAT}/scores.json"
    scores = json.loads(path.read_text()) if path.exists() else {}
    for name in names:
        ardist.save(path.parent / f"{name}.safetensors".replace(" ", "_"), MODELS[name]())
        scores[name] = round(float(score(MODELS[name]()).sum()), 5)
    path.write_text(json.dumps(scores, indent=1) + "\n")


@pytest.mark.slow(after=5)
@pytest.mark.parametrize("name", MODELS)
def test_old_and_new_files_open_alone(name, tmp_path):
    d = MODELS[name]()
    ardist.save(tmp_path / "d", d)
    for loaded in ardist.load(tmp_path / "d"), ardist.load(tmp_path / "d", d):
        assert jax.tree.structure(loaded) == jax.tree.structure(d.replace()) or name == "vmapped"
        assert_array_equal(score(loaded), score(d), strict=True)
    old_files = list(FIXTURES.glob(f"format_*/{name}.safetensors".replace(" ", "_")))
    assert len(old_files) >= (1 if name in SINCE_FORMAT_3 | SINCE_FORMAT_4 else 2)
    for old in old_files:
        expected = json.loads((old.parent / "scores.json").read_text())[name]
        assert np.isfinite(expected)
        for loaded in ardist.load(old), ardist.load(old, d):
            assert_allclose(score(loaded).sum(), expected, rtol=1e-4)


RELEASED = json.loads((FIXTURES / "format_2/more/scores.json").read_text())


@pytest.mark.slow(after=2)
@pytest.mark.parametrize("name", RELEASED)
def test_the_odd_files_of_format_2_score_as_before_and_survive_another_save(name, tmp_path):
    """Models that passed through `jit` or `vmap`, and one whose start has changed since."""
    ardist.save(tmp_path / "d", d := ardist.load(FIXTURES / f"format_2/more/{name}.safetensors"))
    for loaded in d, ardist.load(tmp_path / "d"):
        assert_allclose(score(loaded), RELEASED[name], rtol=1e-5, strict=False)
        assert score(loaded).shape == np.shape(RELEASED[name])


@pytest.mark.slow
def test_an_old_table_that_is_saved_again_still_takes_a_new_like(tmp_path):
    old = ardist.load(FIXTURES / "format_3/tabular.safetensors")
    ardist.save(tmp_path / "d", old)
    assert score(ardist.load(tmp_path / "d", of_a_frame())) == score(old)


def test_a_like_takes_the_start_that_an_old_file_had():
    like = SINCE_FORMAT_3["hold back"]()
    loaded = ardist.load(FIXTURES / "format_2/more/AR_GARCH.safetensors", like)
    assert_allclose(score(loaded), RELEASED["AR_GARCH"], rtol=1e-5)
    assert abs(score(like) - score(loaded)) > 1e-3


def test_every_listed_name_is_in_a_fixture():
    headers = "".join(header_of(path) for path in FIXTURES.glob("format_[3-9]/*.safetensors"))
    # These two are met only beside a user's own functions.
    missing = {name for name in parts.CLASSES if f'"{name}"' not in headers}
    assert missing == {"Recurrent", "StateSpace.head"}


def test_an_argument_that_a_file_lacks_takes_its_default(tmp_path):
    path = edited(tmp_path, ar1(0.5), ', "covariate_coef": null', "")
    assert score(ardist.load(path)) == score(ar1(0.5))


@pytest.mark.slow
def test_a_network_with_a_replaced_layer_needs_like(tmp_path):
    d = build("Transformer", "Categorical", 4)
    d = d.replace(network=eqx.tree_at(lambda n: n.norm, d.network, eqx.nn.LayerNorm(4, eps=0.5)))
    ardist.save(tmp_path / "d", d)
    assert score(ardist.load(tmp_path / "d", d)) == score(d)
    with pytest.raises(ValueError, match=r"no copy of `network` \(Transformer\)"):
        ardist.load(tmp_path / "d")


def test_no_flipped_bit_changes_the_model_unseen(tmp_path):
    ardist.save(path := tmp_path / "d", ar1(0.5, prefix=[1.0]))
    whole = path.read_bytes()
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            ardist.load(path)


def test_a_save_keeps_the_mode_and_follows_a_link(tmp_path):
    ardist.save(target := tmp_path / "d", ar1(0.5))
    target.chmod(0o600)
    (link := tmp_path / "latest").symlink_to("d")
    ardist.save(link, ar1(0.25))
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert ardist.load(target).network.coef == 0.25


def header_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()["model"]


def test_a_float32_file_opens_in_float64(x64):
    d = ardist.load(FIXTURES / "format_2/GRU.safetensors")
    assert d.network.start.dtype == d.covariates.dtype == score(d).dtype == np.float64


def test_a_file_far_from_zero_opens_with_all_its_digits_and_scores_in_float64():
    path = FIXTURES / "format_3/more/far_from_zero.safetensors"
    y = 1e8 + np.random.default_rng(0).normal(size=40).cumsum()
    rounded = ardist.load(path)
    for call in lambda: rounded.log_prob(y[20:]), lambda: rounded.sample(jax.random.key(0)):
        with pytest.raises(ValueError, match=r"float32 cannot hold.*enable_x64"):
            call()
    with jax.enable_x64():
        d = ardist.load(path)
        assert_array_equal(d.prefix, y[:20])
        expected = stats.norm.logpdf(y[20:], 5e7 + 0.125 + y[19:-1] / 2).sum()
        assert_allclose(d.log_prob(y[20:]), expected, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dated", "with_a_future"])
def test_a_file_of_a_time_series_keeps_its_labels(name):
    d = ardist.load(FIXTURES / f"format_3/more/{name}.safetensors")
    frame = pd.read_csv(FIXTURES / "panel.csv", parse_dates=["day"])
    options = {"time": "day", "id": "shop", "covariates": ["price"], "condition_on": 1}
    data = ardist.TimeSeries(frame, **options)
    north, south = (
        np.diff([19, 22, 16.5, 23.5]),
        np.diff([127, 137.5, 1134]),
    )  # less the price's effect
    expected = stats.norm.logpdf(north, 0, 3 * np.sqrt([1, 1, 2])), stats.norm.logpdf(south, 0, 300)
    assert_allclose(d.log_prob(data), list(map(sum, expected)), rtol=1e-5)
    with pytest.raises(ValueError, match=r"is for the series \['north', 'south'\]"):
        d.log_prob(ardist.TimeSeries(frame.replace("south", "west"), **options))
    if name == "with_a_future":
        future = d.forecast(data.values, 1).conditionals(np.zeros(1))
        assert_allclose(future.mean[:, 0], [23.5 - 2 * 2.5, 1134 - 2 * 3.75], rtol=1e-6)


def test_names_of_columns_are_restored(tmp_path):
    table = pd.DataFrame({"a" * 40: np.arange(4.0), "b": 1.0})
    d = ar1(0).replace(network=networks.AR([0.5], covariate_coef=[1, -2]), covariates=table)
    ardist.save(tmp_path / "d", d)
    assert score(ardist.load(tmp_path / "d").replace(covariates=table.iloc[:, ::-1])) == score(d)


def counts(fn):
    network = networks.Transformed(networks.AR([0.5]), fn)
    return AutoregressiveDistribution(network, heads.Poisson(), 4)


def shifted(start):
    fn = jax.tree_util.Partial(jnp.multiply, weights(1))
    return ar1(0).replace(network=networks.Shifted(fn, start))


def recurrent(state, share=0.5):
    network = networks.Recurrent(lambda s: s, lambda s, x: share * s + x, state)
    return ar1(0).replace(network=network)


def scaled(scale):
    return ar1(0.5, transform=transforms.AffineTransform(0, scale))


UNLIKE = {
    "order": (lambda: ar1(0.5, order=[1, 0, 2, 3]), lambda: ar1(0.5), r"\[1 0 2 3\] in the file"),
    "function": (lambda: counts(jnp.log1p), lambda: counts(jnp.sqrt), "log1p in the file, sqrt"),
    "lambda": (lambda: counts(lambda x: jnp.log1p(x)), lambda: counts(jnp.sqrt), "own functions"),
    "listed, then not": (lambda: counts(jnp.log1p), lambda: counts(lambda x: x), "own functions"),
    "closure": (lambda: recurrent(0.0), lambda: recurrent(0.0, 0.6), "own functions"),
    "head": (
        lambda: ar1(0.5).replace(head=lambda out: Normal(out)),
        lambda: ar1(0.5).replace(head=lambda out: Laplace(out)),
        "own functions",
    ),
    "start": (lambda: shifted(1), lambda: shifted(2), r"network.start: 1.0 in the file, 2.0"),
    "state": (lambda: recurrent(0.0), lambda: recurrent(1e-6), "network.state: 0.0 in the file"),
    "no transform": (lambda: scaled(2), lambda: ar1(0.5), "AffineTransform.* in the file, None"),
    "other scale": (lambda: scaled(2), lambda: scaled(3), r"\[2\.\] in the file, \[3\.\]"),
    "image": (lambda: ar1(0.5, (2, 3)), lambda: ar1(0.5, (3, 2)), r"event_shape: \(2, 3\)"),
}


@pytest.mark.parametrize("case", UNLIKE)
def test_a_like_with_another_meaning_is_refused(case, tmp_path):
    saved, other, message = UNLIKE[case]
    ardist.save(tmp_path / "d", saved())
    assert ardist.load(tmp_path / "d", saved()).event_shape == saved().event_shape
    with pytest.raises(ValueError, match=message):
        ardist.load(tmp_path / "d", other())


def test_own_code_needs_like_and_may_be_for_another_length(tmp_path):
    def model(offsets):
        network = jax.tree_util.Partial(lambda w, x: w * offsets + 0 * x, weights(1))
        return AutoregressiveDistribution(network, heads.Gaussian(1.0), len(offsets))

    ardist.save(tmp_path / "d", model(np.arange(4)))
    assert ardist.load(tmp_path / "d", model(np.arange(6))).event_shape == (6,)
    with pytest.raises(ValueError, match=r"no copy of `network` \(Partial\)\. Pass `like=`"):
        ardist.load(tmp_path / "d")


def test_a_model_moves_to_another_length_in_its_own_kind_of_order(tmp_path):
    ardist.save(tmp_path / "d", ar1(0.5, order=[3, 2, 1, 0]))
    assert ardist.load(tmp_path / "d", ar1(0.0, 2, order=[1, 0])).network.coef == 0.5


@pytest.mark.parametrize("head", ["lambda positive", "lambda moving support", "PerPosition"])
def test_own_code_is_told_apart_under_any_support(head, tmp_path):
    d = build("module", head, 4)
    ardist.save(tmp_path / "d", d)
    assert_array_equal(ardist.load(tmp_path / "d", d).network.weight, d.network.weight)
    with pytest.raises(ValueError, match="own functions"):
        ardist.load(tmp_path / "d", d.replace(network=Dense(d.network.weight, lambda x: x + 1)))


def edited(tmp_path, d, old, new, **tensors):
    ardist.save(path := tmp_path / "d", d)
    header = header_of(path)
    assert old in header
    metadata = {"ardist_format": "4", "settings": "{}", "model": header.replace(old, new)}
    tensors = safetensors.numpy.load_file(path) | tensors
    metadata["checksum"] = files.checksum(tensors, metadata)
    safetensors.numpy.save_file(tensors, path, metadata)
    return path


def seasonal():
    return ar1(0).replace(
        network=filters.SARIMA(1.0, seasonal_ma=0.5, period=4), head=heads.Gaussian()
    )


EDITS = {
    "class": (lambda: ar1(0.5), '"AR"', '"antigravity.fly"', "not on ardist's lists"),
    "function": (lambda: counts(jnp.log1p), '"log1p"', '"load"', "not on ardist's lists"),
    "field": (lambda: ar1(0.5), '"lags"', '"__class__"', "unexpected keyword"),
    "depth": (lambda: build("GRU", "Categorical", 4), '"depth": 2', '"depth": 99999', "`depth`"),
    "lag": (lambda: ar1(0.5), '{"tuple": [1]}', '{"tuple": [1000000000000]}', "`lags` of its AR"),
    "event": (lambda: ar1(0.5), '"event_shape": [4]', '"event_shape": [4, 1000000000000]', "limit"),
    "batch": (lambda: ar1(0.5), '"batch_shape": []', '"batch_shape": [1000000000000]', "limit"),
    "states": (seasonal, '"period": 4', '"period": 1000000', "1,000,001 states"),
    "parameter": (lambda: ar1(0.5), '"scale": 1.0', '"scale": -1.0', "`scale` of Gaussian"),
    "nesting": (lambda: ar1(0.5), "null", "[" * 100_000, "damaged"),
}


@pytest.mark.parametrize("case", EDITS)
def test_an_edited_header_is_refused(case, tmp_path):
    model, old, new, message = EDITS[case]
    with pytest.raises(ValueError, match=message):
        ardist.load(edited(tmp_path, model(), old, new))
    assert "antigravity" not in sys.modules


def test_an_empty_array_cannot_declare_a_vast_batch(tmp_path):
    with pytest.raises(ValueError, match="is empty, but has the shape"):
        ardist.load(edited(tmp_path, ar1(0.5), "AR", "AR", prefix=np.zeros((10**12, 0))))
