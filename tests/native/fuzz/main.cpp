// Checks that for any arguments, the core either refuses with a message or stays within bounds.
//
//   fuzz plan FIRST_SEED COUNT        tries attributes, plugin fields and tensor descriptors
//   fuzz run FIRST_SEED COUNT         also runs the kernels on the small problems that are accepted
//   fuzz programs FIRST_SEED COUNT    does the same for only the ops that run a program
#include <csignal>
#include <map>
#include <sstream>
#include <string>

#include "fields.h"
#include "handles.h"
#include "problem.h"
#include "running.h"

// The emulator switches stacks without telling the sanitizer, so use after return cannot be
// checked. Aborting on an error lets the signal handler report the seed.
extern "C" const char* __asan_default_options() {
    return "detect_stack_use_after_return=0:abort_on_error=1";
}
extern "C" const char* __ubsan_default_options() { return "print_stacktrace=1:abort_on_error=1"; }

namespace fuzz {
namespace {

// Counts each outcome and each kernel launch, which shows what the trials reach.
std::map<std::string, int64_t> tally;
char how_to_repeat[80];

void count_launches() {
    constexpr std::string_view kNamespace = "cuda::";
    std::istringstream log(simt_launches());
    for (std::string line; std::getline(log, line);) {
        const size_t name = line.find(kNamespace) + kNamespace.size();
        ++tally["launched " + line.substr(name, line.find_first_of("<(", name) - name)];
    }
}

bool has_long_list(const trtrnn_node& node) {
    return std::any_of(node.attributes, node.attributes + node.attribute_count,
                       [](const auto& attribute) { return attribute.count > TRTRNN_MAX_RANK; });
}

// Gives one random problem to the functions with and without a handle, which must agree on it.
// Returns how far the trial got.
std::string trial(Draw draw, bool may_run, bool only_programs) {
    const trtrnn_op& op = draw_op(draw, only_programs);
    const auto attributes = draw_attributes(draw, op);
    const bool is_plugin = op.is_node == TRTRNN_PLUGIN_NODE;
    auto plugin = is_plugin ? through_fields(draw, op, attributes) : std::nullopt;
    if (is_plugin) ++tally[plugin ? "accepted the fields" : "refused the fields"];

    const trtrnn_node node{&op, attributes.starts.data(), draw_attribute_count(draw, op)};
    const bool prefers_cpu = op.is_node == TRTRNN_LAYER_NODE && !draw.one_in(8);
    const int32_t device = prefers_cpu ? TRTRNN_CPU : draw.pick({TRTRNN_CPU, TRTRNN_CUDA});
    Handle handle = create_handle(node, attributes, device);
    const bool needs_handle = handle && has_long_list(node);
    std::vector<trtrnn_rule> rules(op.input_count + op.output_count);
    const int32_t ports = int32_t(rules.size());
    expect(accepts(trtrnn_shape_rules, &node, rules.data(), ports) == (handle && !needs_handle),
           "both interfaces accept the same attributes");
    if (!handle) return "refused the attributes";
    if (needs_handle) {
        ++tally["accepted a long list"];
        expect(accepts(trtrnn_handle_rules, handle.get(), rules.data(), ports), "it has rules");
    }
    if (node.attribute_count < op.attribute_count) ++tally["used a default"];

    auto tensors = draw_inputs(draw, op, rules, weight_type_of(op, attributes.starts));
    if (plugin) check_plugin(draw, *plugin, tensors);
    tensors.resize(rules.size());
    const trtrnn_problem problem{node, tensors.data(), draw.spoiled(op.input_count),
                                 draw.spoiled(op.output_count), draw.spoiled(device)};
    if (problem.device != device) handle = create_handle(node, attributes, problem.device);
    if (handle && draw.one_in(4)) plan_something_else(draw, handle.get(), op);
    size_t workspace_bytes = 0;
    const bool planned =
        accepts(trtrnn_handle_plan, handle.get(), problem.inputs, problem.input_count,
                &tensors[op.input_count], problem.output_count, &workspace_bytes);
    if (!needs_handle) {
        std::vector<trtrnn_tensor> outputs(op.output_count);
        size_t bytes = 0;
        expect(accepts(trtrnn_plan, &problem, outputs.data(), &bytes) == planned &&
                   bytes == workspace_bytes &&
                   !std::memcmp(outputs.data(), &tensors[op.input_count],
                                outputs.size() * sizeof outputs[0]),
               "both interfaces make the same plan");
    }
    if (!planned) return "refused the descriptors";
    expect(workspace_bytes <= PTRDIFF_MAX, "a workspace's size does not wrap");
    if (!may_run || !is_small(op, tensors, workspace_bytes)) return "planned";
    if (runs_program(op) && !can_run(attributes.lists[0], tensors[0])) return "planned";

    if (!needs_handle && draw.one_in(2)) handle.reset();
    run(draw, std::move(handle), problem, tensors, workspace_bytes);
    count_launches();
    const bool in_int8 = op.input_count > 1 && tensors[1].dtype == TRTRNN_INT8;
    return std::string("ran ") + op.name + (in_int8 ? " in int8" : "");
}

}  // namespace
}  // namespace fuzz

int main(int count, char** arguments) {
    using namespace fuzz;
    const std::string mode = count == 4 ? arguments[1] : "";
    if (mode != "plan" && mode != "run" && mode != "programs") {
        std::fputs("Usage: fuzz plan|run|programs FIRST_SEED COUNT\n", stderr);
        return 2;
    }
    std::signal(SIGABRT, [](int) { std::fputs(how_to_repeat, stderr); });
    const long first = std::atol(arguments[2]), end = first + std::atol(arguments[3]);
    for (long seed = first; seed < end; ++seed) {
        std::snprintf(how_to_repeat, sizeof how_to_repeat, "To repeat: fuzz %s %ld 1\n",
                      mode.c_str(), seed);
        ++tally[trial(Draw(seed), mode != "plan", mode == "programs")];
    }
    for (const auto& [event, times] : tally) std::printf("%9ld %s\n", times, event.c_str());
}
