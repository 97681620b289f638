"""Faults to plant in the OpenCL example: the kit's test that must fail first, and the edits that make it."""

# Each edit is a file, the text to replace, and its replacement.
FAULTS = {
    "launch drops y and z": (
        "test_a_launch_has_three_dimensions[eager]",
        (
            "kernels.py",
            "ready, global_size(grid, block), block)",
            "ready, global_size(grid, block)[:1], block[:1])",
        ),
    ),
    "graph drops y and z": (
        "test_a_launch_has_three_dimensions[as captured]",
        ("command_buffer.py", "ready.int_ptr, 3,", "ready.int_ptr, 1,"),
    ),
    "scalars of 32 bits": (
        "test_integers_arrive_whole[eager]",
        ("kernels.py", "value[: param.size])", "value[:4].ljust(8, bytes(1))[: param.size])"),
    ),
    "kernels cached by name": (
        "test_two_modules_keep_their_kernels_of_one_name_apart",
        (
            "kernels.py",
            "= cl.Kernel(module, name)",
            "= vars(device).setdefault(name, cl.Kernel(module, name))",
        ),
    ),
    "unlocked arguments": (
        "test_threads_launch_one_kernel_with_their_own_arguments",
        ("kernels.py", "with self.lock:", "if True:"),
    ),
    "executable overlaps itself": (
        "test_an_executable_never_overlaps_itself",
        ("graphs.py", "queue.wait_for(found.last_replay)", "pass"),
    ),
    "free does nothing": (
        "test_freed_memory_comes_back",
        ("memory.py", "device.blocks.pop(address).release()", "pass"),
    ),
    "weak alignment": (
        "test_allocations_are_aligned",
        ("memory.py", "device.blocks, nbytes, 0)", "device.blocks, nbytes + 4, 0) + 4"),
        ("memory.py", "device.blocks.pop(address)", "device.blocks.pop(address - 4)"),
    ),
    "wrong device index": (
        "test_an_index_opens_its_own_device",
        ("devices.py", "return cards()[index]", "return cards()[0]"),
    ),
    "copy sizes of 32 bits": (
        "test_sizes_have_more_than_32_bits",
        (
            "memory.py",
            "span(dst, nbytes), span(src, nbytes)",
            "span(dst, nbytes % 2**32), span(src, nbytes % 2**32)",
        ),
    ),
    "fill sizes of 32 bits": (
        "test_sizes_have_more_than_32_bits",
        ("memory.py", "span(dst, nbytes), bytes", "span(dst, nbytes % 2**32), bytes"),
    ),
    "peer copy copies nothing": (
        "test_copies_go_to_and_from_a_peer",
        ("memory.py", "@hook\ndef fill", "@hook\ndef copy_peer():\n    pass\n\n\n@hook\ndef fill"),
    ),
}
