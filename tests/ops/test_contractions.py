"""Einsum, determinants and Fourier transforms."""

import numpy as np
import pytest
import tensorkiln
from one_node import FIXED, OPEN, Node, between, floats
from support import Graph, assert_agrees, assert_close, kernels_of, normal, run

EQUATIONS = [
    "bhqd,bhkd->bhqk", "bqnc,bnchw->bqnhw", "ij,jk,kl->li", "...ij,...j", "iij,jk->ki", "ij,kl->jlk", "ij,ij->",
    "aB,Bc", "i...->...", "ii", "abc,cd->d", "i,ij->j",
]  # fmt: skip


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation):
    terms = equation.split("->")[0].replace("...", "yz").split(",")
    node = Node("Einsum", *[OPEN] * len(terms), equation=equation)
    for extent in (lambda letter: ord(letter) % 5 + 2, lambda _: 1, lambda letter: ord(letter) % 3):
        operands = [normal(*map(extent, term), seed=seed) for seed, term in enumerate(terms)]
        assert_close(node(*operands), np.asarray(np.einsum(equation, *operands)))


def test_einsum_broadcasts():
    Node("Einsum", OPEN, OPEN, equation="...ij,...jk->...ik").agrees(normal(1, 3, 4, 5), normal(2, 1, 5, 6))


def test_einsum_reaches_the_matmul_template():
    g = Graph()
    model = g.model(g.Einsum(g.input("x", [2, 8, 32]), normal(4, 32, 16), equation="bsd,hde->bhse"))
    assert "matmul" in kernels_of(model)


@pytest.mark.parametrize(
    ("equation", "complaint"),
    [
        ("ij,jk", "2 terms for 1"),
        ("ijk", "rank 2"),
        ("ij->ii", "once"),
        ("ij->k", "once"),
        ("i.j", "ellipsis"),
        ("ii", "equal"),
    ],
)
def test_bad_equations(equation, complaint):
    Node("Einsum", FIXED, equation=equation).refuses(normal(2, 3), match=complaint)


def test_determinant():
    node = Node("Det", OPEN)
    for x in (
        normal(500, 7, 7),
        normal(2, 1, 1),
        normal(2, 0, 0),
        np.ones((1, 3, 3), "f"),
        np.eye(4, dtype="f")[None, ::-1],
    ):
        assert_close(node(x), np.linalg.det(x))
    assert np.isnan(node(floats(0, 1, np.nan, 1).reshape(1, 2, 2)))
    node.refuses(normal(1, 2, 3), match="rows and the columns")


def test_grouped_matmul_checks_its_groups():
    node, x, weights = Node("GroupedMatMul", OPEN, OPEN, OPEN, opset=29), normal(3, 19), normal(4, 19, 21)
    groups = between(0, 4, 3, 2)
    assert_close(node(x, weights, groups), np.einsum("mk,mskn->msn", x, weights[groups]))
    node.refuses(x, weights, groups - 4, match=r"there is no group .* among its 4")


def by_numpy(x, length, axis, inverse, onesided):
    signal = x.astype(np.float64) @ np.array([1, 1j][: x.shape[-1]])
    if inverse and onesided:
        return np.fft.irfft(signal, length, axis)[..., None].astype(x.dtype)
    spectrum = (np.fft.ifft if inverse else np.fft.rfft if onesided else np.fft.fft)(signal, length, axis)
    return np.stack([spectrum.real, spectrum.imag], -1).astype(x.dtype)


KINDS = [(0, 0, 2), (1, 0, 2), (0, 1, 1), (1, 1, 2)]


@pytest.mark.parametrize(("inverse", "onesided", "parts"), KINDS)
@pytest.mark.parametrize("length", [15, 512])
def test_transforms_of_a_fixed_length(length, inverse, onesided, parts):
    x = normal(3, 300, 2, parts)
    result = Node("DFT", FIXED, np.int64(length), np.int64(1), inverse=inverse, onesided=onesided)(x)
    assert_close(result, by_numpy(x, length, 1, inverse, onesided), 2e-6)


def test_transforms_of_any_length():
    node = Node("DFT", OPEN, FIXED, FIXED, inverse=1)
    for shape, length, axis in [((2, 7, 2), 7, 1), ((1, 1, 1), 1, 0), ((9, 0, 2), 4, 0), ((1, 40009, 2), 40009, 1)]:
        x = normal(*shape)
        assert_close(node(x, np.int64(length), np.int64(axis)), by_numpy(x, length, axis, 1, 0), 1e-6)
    node.refuses(normal(1, 2, 3), np.int64(2), np.int64(1), match="must be 1 or 2, not 3")
    node.refuses(normal(1, 2, 2), np.int64(0), np.int64(1), match="length must be positive")
    node.refuses(normal(1, 2, 2), np.int64(2), np.int64(-1), match="cannot be the last")


@pytest.mark.parametrize("size", [400, 256])
def test_stft(size):
    g = Graph()
    model = g.model(g.STFT(g.input("x", ["batch", "time", 1]), np.int64(160), g.HannWindow(np.int64(size))))
    assert_agrees(model, {"x": normal(2, 1777, 1)}, {"x": normal(1, size, 1)}, tolerance=1e-4)
    with pytest.raises(tensorkiln.Error, match="does not fit in a signal of 100"):
        run(model, {"x": normal(1, 100, 1)})


def test_mel_weights():
    node = Node("MelWeightMatrix", *[FIXED] * 5)
    node.agrees(np.int64(40), np.int64(512), np.int64(16000), np.float32(20), np.float32(7600))
    node.refuses(
        np.int64(40), np.int64(512), np.int64(16000), np.float32(20), np.float32(9000), match="half the sample"
    )
