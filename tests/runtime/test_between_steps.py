"""The user's code stops hoisting if it can run between steps, and only then."""

from functools import partial, wraps

import pytest
from diffusers.hooks import HookRegistry, ModelHook

import optpipe
from optpipe.runtime.between_steps import runs_users_code
from tests.support.block_pipelines import BLOCK_PIPELINES
from tests.support.calls import assert_agrees

HOISTING = {"rules": ["concat_qkv", "hoist_conditioning"]}


def wrap(owner, method, act):
    inner = getattr(owner, method)
    setattr(owner, method, wraps(inner)(lambda *args, **kwargs: act() or inner(*args, **kwargs)))


def add_model_hook(pipe, act):
    class Acting(ModelHook):
        def pre_forward(self, module, *args, **kwargs):
            return act() or (args, kwargs)

    HookRegistry.check_if_exists_or_initialize(pipe.transformer).register_hook(Acting(), "acting")


ROUTES = {
    "hook": lambda pipe, act: pipe.transformer.register_forward_pre_hook(lambda *_: act()),
    "diffusers' hook": add_model_hook,
    "forward": lambda pipe, act: wrap(pipe.transformer, "forward", act),
    "step": lambda pipe, act: wrap(pipe.scheduler, "step", act),
}


@pytest.mark.parametrize("route", ROUTES)
def test_code_round_the_denoiser_may_write_to_its_weights(device, route):
    def negate(model):
        model.blocks[1].attn2.to_v.weight.neg_()

    build, call = BLOCK_PIPELINES["Wan"]
    pipe, stock = build().to(device), build().to(device)
    optpipe.optimize(pipe, HOISTING, strict=True)
    for each in pipe, stock:
        ROUTES[route](each, partial(negate, each.transformer))
    assert_agrees(call(pipe, steps=3), call(stock, steps=3))


def test_model_offloading_and_a_hook_on_the_vae_do_not_stop_hoisting(device):
    pipe = BLOCK_PIPELINES["Flux2Klein"][0]().to(device)
    stock_class = type(pipe)
    optpipe.optimize(pipe, HOISTING)
    pipe.vae.register_forward_hook(print)
    pipe.enable_model_cpu_offload(device=device)
    assert not runs_users_code(pipe, stock_class, ())
