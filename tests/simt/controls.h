// What tests can set and ask of the pretended device.
#pragma once

extern "C" {

// Each multiprocessor holds `occupancy` blocks, and a cooperative launch gets only the `granted`
// ones. The kernels behave as if compiled for the compute capability `target`, such as 75. Also
// clears the log of launches.
void simt_reset(int multiprocessors, int occupancy, int granted, int target, unsigned first_seed);

// Returns the device that was current.
int simt_set_device(int device);

// A line for each of this thread's launches since the reset: device, stream and kernel.
const char* simt_launches();
}
