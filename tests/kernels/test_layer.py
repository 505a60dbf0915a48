import pytest
import torch

from forerun.kernels.layer import HeadNorms, gated_silu, rms_norm, rotate_heads
from tests.kernels.launches import check_compiles_once, guarded

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


def strided(device, dtype, *shape, seed=0):
    """Random values, as a view whose rows lie apart."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape[:-1], shape[-1] + 3, generator=generator).to(device, dtype)[..., :-3]


def check(actual, expected, dtype):
    assert actual.dtype == dtype
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


def normalised(rows, weight, eps):
    return rows.double() / (rows.double().square().mean(-1, keepdim=True) + eps).sqrt() * weight


@each_dtype
@pytest.mark.parametrize("size", [1, 40, 576])
@pytest.mark.parametrize("adds", [False, True])
def test_rms_norm_equals_its_formula(device, dtype, size, adds):
    rows, residual = (strided(device, dtype, 3, size, seed=seed) for seed in (0, 1))
    weight = strided(device, dtype, size, seed=2)
    rows[0] = residual[0] = 0
    total = rows.double() + adds * residual.double()
    with guarded():
        result = rms_norm(rows, weight, 0.25, residual if adds else None)
    check(rows, total, dtype)
    check(result, normalised(total, weight, 0.25), dtype)


@each_dtype
@pytest.mark.parametrize(("queries", "keys", "size"), [(1, 1, 2), (9, 3, 64), (5, 1, 24)])
@pytest.mark.parametrize("has_norms", [False, True])
def test_rotation_equals_a_complex_product(device, dtype, queries, keys, size, has_norms):
    heads = strided(device, dtype, 3, queries + keys, size)
    angles = 9 * strided(device, torch.float64, 3, size // 2, seed=1)
    cos, sin = (part.repeat(1, 2).to(dtype) for part in (angles.cos(), angles.sin()))
    norms = HeadNorms(*strided(device, dtype, 2, size, seed=2), 0.25) if has_norms else None
    before = heads.clone()
    with guarded():
        result = rotate_heads(heads, queries, cos, sin, norms)

    expected = heads.double()
    if has_norms:
        weights = torch.stack([norms.queries] * queries + [norms.keys] * keys)
        expected = normalised(heads, weights, 0.25)
    turned = torch.complex(*expected.chunk(2, 2)) * (angles[:, None] * 1j).exp()
    check(result, torch.cat([turned.real, turned.imag], 2), dtype)
    assert torch.equal(heads, before)


@each_dtype
@pytest.mark.parametrize("size", [1, 48, 1500])
def test_gated_silu_equals_its_formula(device, dtype, size):
    rows = strided(device, dtype, 3, 2 * size)
    rows[:2, 0] = torch.tensor([80, -80])
    gate, up = rows.double().chunk(2, 1)
    with guarded():
        result = gated_silu(rows)
    check(result, gate / (1 + (-gate).exp()) * up, dtype)


def test_shapes_that_do_not_fit_are_refused():
    rows = torch.zeros(2, 5)
    with pytest.raises(ValueError, match="must have shape"):
        rms_norm(rows, torch.ones(4), 1e-6)
    with pytest.raises(ValueError, match="must have shape"):
        rms_norm(rows, torch.ones(5), 1e-6, residual=rows[:1])
    with pytest.raises(ValueError, match="can't rotate"):
        rotate_heads(rows[:, None], 1, rows, rows)
    with pytest.raises(ValueError, match="even"):
        gated_silu(rows)


def launch_layer(num_rows, width, queries, keys, head_size, inner):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    rms_norm(empty(num_rows, width), empty(width), 1e-6)
    rms_norm(empty(num_rows, width), empty(width), 1e-6, empty(num_rows, width))
    heads = empty(num_rows, queries + 2 * keys, head_size)[:, :-keys]
    angles = empty(num_rows, head_size)
    rotate_heads(heads, queries, angles, angles)
    rotate_heads(heads, queries, angles, angles, HeadNorms(*empty(2, head_size), 1e-6))
    gated_silu(empty(num_rows, 2 * inner))


@pytest.mark.parametrize("geometry", [(4096, 32, 8, 128, 12_288), (576, 9, 3, 64, 1536)])
def test_any_number_of_rows_shares_one_compilation(geometry):
    check_compiles_once(launch_layer, *[(rows, *geometry) for rows in (1, 16, 515)])
