// This program runs the ops that qemu.py writes to its standard input, and writes their outputs.
//
// Everything is a list: a 64-bit count of bytes, and those bytes. A request has the op's name; the
// number of threads, whether to pack the weights, and the number of attributes; each attribute; and
// two lists for each input. The first has its type, its address modulo 64 and its shape, and the
// second its data. A reply has a message, and if that is empty, two such lists for each output.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "core/host.h"
#include "core/types.h"

extern "C" int32_t trtrnn_openmp_for(void*, int32_t, trtrnn_task, void*, size_t);

namespace trtrnn {
namespace {

template <class T>
std::vector<T> read_list() {
    uint64_t bytes = 0;
    if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(0);
    std::vector<T> list(bytes / sizeof(T));
    if (bytes && std::fread(list.data(), bytes, 1, stdin) != 1) std::exit(1);
    return list;
}

void write_list(const void* data, uint64_t bytes) {
    std::fwrite(&bytes, sizeof bytes, 1, stdout);
    std::fwrite(data, bytes, 1, stdout);
}

// This memory starts as NaN in every type, and has margins that show a stray write.
class Buffer {
public:
    explicit Buffer(size_t bytes, size_t offset = 0)
        : memory_(bytes + 4 * kLine, kPoison),
          data_(memory_.data() + kLine + -uintptr_t(memory_.data()) % kLine + offset, bytes) {}
    Buffer(Buffer&&) = default;

    std::span<uint8_t> data() const { return data_; }

    void check_margins() const {
        for (size_t i = 0; i < kLine; ++i)
            require(*(data_.data() - 1 - i) == kPoison && data_.data()[data_.size() + i] == kPoison,
                    "a kernel wrote outside its buffer");
    }

private:
    static constexpr size_t kLine = 64;
    static constexpr uint8_t kPoison = 255;
    std::vector<uint8_t> memory_;
    std::span<uint8_t> data_;
};

struct Request {
    const trtrnn_op* op = nullptr;
    trtrnn_executor executor{};
    bool packs = false;
    std::vector<AttributeValues> attributes;
    std::vector<trtrnn_tensor> types;
    std::vector<Buffer> inputs;
    std::vector<void*> addresses;
};

Request read_request() {
    Request request;
    const auto name = read_list<char>();
    for (int i = 0; !request.op || request.op->name != std::string(name.begin(), name.end()); ++i)
        require(request.op = trtrnn_op_at(i), "the table has no such op");
    const auto counts = read_list<int64_t>();
    request.executor.parallel_for = trtrnn_openmp_for;
    request.executor.threads = int32_t(counts[0]);
    request.packs = counts[1];
    for (int i = 0; i < counts[2]; ++i) request.attributes.push_back(read_list<int64_t>());
    for (int i = 0; i < request.op->input_count; ++i) {
        const auto header = read_list<int64_t>();
        const auto bytes = read_list<uint8_t>();
        trtrnn_tensor type{int32_t(header[0]), int32_t(header.size() - 2), {}};
        std::copy(header.begin() + 2, header.end(), type.shape);
        uint8_t* const data = request.inputs.emplace_back(bytes.size(), header[1]).data().data();
        std::copy(bytes.begin(), bytes.end(), data);
        request.types.push_back(type);
        request.addresses.push_back(type.dtype == TRTRNN_ABSENT ? nullptr : data);
    }
    return request;
}

struct Results {
    std::vector<trtrnn_tensor> types;
    std::vector<Buffer> outputs;
};

Results run(const Request& request) {
    Handle handle(*request.op, request.attributes, TRTRNN_CPU);
    Results results{std::vector<trtrnn_tensor>(request.op->output_count), {}};
    if (request.packs) {
        handle.plan(request.types, results.types);
        handle.pack(request.addresses);
    }
    const Buffer workspace(handle.plan(request.types, results.types));
    std::vector<void*> addresses = request.addresses;
    for (const trtrnn_tensor& type : results.types) {
        size_t bytes = size_of(type.dtype);
        for (int axis = 0; axis < type.rank; ++axis) bytes *= type.shape[axis];
        addresses.push_back(results.outputs.emplace_back(bytes).data().data());
    }
    handle.run(addresses, workspace.data().data(), workspace.data().size(), request.executor);
    workspace.check_margins();
    for (const Buffer& output : results.outputs) output.check_margins();
    return results;
}

void serve() {
    const Request request = read_request();
    try {
        const Results results = run(request);
        write_list("", 0);
        for (size_t i = 0; i < results.outputs.size(); ++i) {
            const trtrnn_tensor& type = results.types[i];
            std::vector<int64_t> header{type.dtype, 0};
            header.insert(header.end(), type.shape, type.shape + type.rank);
            write_list(header.data(), header.size() * sizeof(int64_t));
            write_list(results.outputs[i].data().data(), results.outputs[i].data().size());
        }
    } catch (const Error& error) {
        write_list(error.what(), std::strlen(error.what()));
    }
    std::fflush(stdout);
}

}  // namespace
}  // namespace trtrnn

int main() {
    while (true) trtrnn::serve();
}
