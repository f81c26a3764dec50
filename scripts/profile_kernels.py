"""Print where the GPU's time goes in one optimized call: python scripts/profile_kernels.py"""

import argparse

from torch.profiler import ProfilerActivity, profile

import optpipe


def main() -> None:
    parser = argparse.ArgumentParser(description="List the GPU kernels of one call, by time.")
    parser.add_argument("--model", default="random:dit-xl-2-256")
    parser.add_argument("--profile", default="dit_fast")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rows", type=int, default=12)
    options = parser.parse_args()

    pipe = optpipe.load(options.model, profile=options.profile, device="cuda")
    pipe.set_progress_bar_config(disable=True)
    call = {"class_labels": [0] * options.batch, "num_inference_steps": 25}
    optpipe.optimize(pipe, options.profile).warmup(**call)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        pipe(**call)

    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
    print(f"{sum(kernel.device_time_total for kernel in kernels) / 1000:7.2f} ms in all")
    for kernel in kernels[: options.rows]:
        print(f"{kernel.device_time_total / 1000:7.2f} ms {kernel.count:6} x {kernel.key[:80]}")


if __name__ == "__main__":
    main()
