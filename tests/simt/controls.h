// What tests can set and ask of the pretended device.
#pragma once

extern "C" {

// A cooperative launch gets only the `granted` multiprocessors. Also clears the log of launches.
void simt_reset(int multiprocessors, int granted, int major, unsigned first_seed);

// Returns the device that was current.
int simt_set_device(int device);

// A line for each of this thread's launches since the reset: device, stream and kernel.
const char* simt_launches();
}
