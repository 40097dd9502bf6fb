// Whatever it is told, the core refuses with a message or stays within bounds.
//
//   fuzz plan FIRST_SEED COUNT    attributes, plugin fields and descriptors
//   fuzz run FIRST_SEED COUNT     the same, and then the kernels, on what is accepted and small
#include <csignal>
#include <map>
#include <sstream>
#include <string>

#include "fields.h"
#include "problem.h"
#include "running.h"

// The emulator switches stacks behind the sanitizer's back. Aborting lets the seed be reported.
extern "C" const char* __asan_default_options() {
    return "detect_stack_use_after_return=0:abort_on_error=1";
}
extern "C" const char* __ubsan_default_options() { return "print_stacktrace=1:abort_on_error=1"; }

namespace fuzz {
namespace {

// How often each thing happened, which shows what the trials reach.
std::map<std::string, int64_t> tally;
char how_to_repeat[64];

void count_launches() {
    constexpr std::string_view kNamespace = "cuda::";
    std::istringstream log(simt_launches());
    for (std::string line; std::getline(log, line);) {
        const size_t name = line.find(kNamespace) + kNamespace.size();
        ++tally["launched " + line.substr(name, line.find('<', name) - name)];
    }
}

// Returns how far the trial got.
std::string trial(Draw draw, bool may_run) {
    const trtrnn_op& op = draw_op(draw);
    const auto attributes = draw_attributes(draw, op);
    const auto plugin = op.is_node ? through_fields(draw, op, attributes) : std::nullopt;
    if (op.is_node) ++tally[plugin ? "accepted the fields" : "refused the fields"];

    const trtrnn_node node{&op, attributes.data(), draw.spoiled(op.attribute_count)};
    std::vector<trtrnn_rule> rules(op.input_count + op.output_count);
    if (!accepts(trtrnn_shape_rules, &node, rules.data(), int32_t(rules.size())))
        return "refused the attributes";

    auto tensors = draw_inputs(draw, op, rules);
    if (plugin) check_plugin(draw, *plugin, tensors);
    tensors.resize(rules.size());
    const trtrnn_problem problem{node, tensors.data(), draw.spoiled(op.input_count),
                                 draw.spoiled(op.output_count),
                                 draw.spoiled<int32_t>(draw.pick({TRTRNN_CPU, TRTRNN_CUDA}))};
    size_t workspace_bytes = 0;
    if (!accepts(trtrnn_plan, &problem, &tensors[op.input_count], &workspace_bytes))
        return "refused the descriptors";
    expect(workspace_bytes <= PTRDIFF_MAX, "a workspace's size does not wrap");
    if (!may_run || !is_small(op, tensors, workspace_bytes)) return "planned";

    run(draw, problem, tensors, workspace_bytes);
    count_launches();
    return std::string("ran ") + op.name;
}

}  // namespace
}  // namespace fuzz

int main(int count, char** arguments) {
    using namespace fuzz;
    const std::string mode = count == 4 ? arguments[1] : "";
    if (mode != "plan" && mode != "run") {
        std::fputs("Usage: fuzz plan|run FIRST_SEED COUNT\n", stderr);
        return 2;
    }
    std::signal(SIGABRT, [](int) { std::fputs(how_to_repeat, stderr); });
    const long first = std::atol(arguments[2]), end = first + std::atol(arguments[3]);
    for (long seed = first; seed < end; ++seed) {
        std::snprintf(how_to_repeat, sizeof how_to_repeat, "To repeat: fuzz %s %ld 1\n",
                      mode.c_str(), seed);
        ++tally[trial(Draw(seed), mode == "run")];
    }
    for (const auto& [event, times] : tally) std::printf("%9ld %s\n", times, event.c_str());
}
