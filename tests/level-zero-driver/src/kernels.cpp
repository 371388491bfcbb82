#include "kernels.hpp"

#include "opencl.hpp"
#include "page_table.hpp"

namespace driver {

struct BuildLog : Object {
    static constexpr auto NAME = "build log";
    std::string text;
};

struct Module : Object {
    static constexpr auto NAME = "module";
    std::shared_ptr<Device> device;
    Outline outline;
    std::vector<uint32_t> words;
    std::string options;
    // By the indirect access of their kernels.
    std::map<ze_kernel_indirect_access_flags_t, Program> programs;
    unsigned kernels = 0;
};

struct Kernel : Object {
    static constexpr auto NAME = "kernel";
    std::shared_ptr<Module> module;
    std::string name;
    Signature signature;
    std::vector<std::optional<Argument>> arguments;
    std::array<size_t, 3> group_size{}, offset{};
    ze_kernel_indirect_access_flags_t indirect_access = 0;
};

static const char *why_not_built(const std::optional<Outline> &outline) {
    constexpr uint32_t SPIRV_1_2 = 0x10200;
    if (!outline)
        return "the module is not SPIR-V";
    if (outline->version > SPIRV_1_2)
        return "the module needs a later SPIR-V than 1.2";
    if (outline->needs_f64 && !settings().f64)
        return "the device has no double precision";
    return nullptr;
}

static std::string opencl_options(const char *flags) {
    // Without this version, the runtime turns atomic loads and stores into functions that it lacks.
    std::string options = "-cl-std=CL2.0";
    if (!settings().denormals)
        options += " -cl-denorms-are-zero";
    if (flags && strstr(flags, "-fp32-correctly-rounded-divide-sqrt"))
        options += " -cl-fp32-correctly-rounded-divide-sqrt";
    return options;
}

static ze_result_t write_text(const std::string &text, size_t *bytes, char *out) {
    if (out)
        snprintf(out, *bytes, "%s", text.c_str());
    *bytes = text.size() + 1;
    return SUCCESS;
}

static ze_result_t zeModuleCreate(ze_context_handle_t context, ze_device_handle_t device,
                                  const ze_module_desc_t *desc, ze_module_handle_t *out,
                                  ze_module_build_log_handle_t *out_log) {
    ENTER();
    CHECK_TYPE(desc, MODULE_DESC);
    REQUIRE(desc->pInputModule && desc->inputSize > 0, "the module is empty");
    if (desc->format != ZE_MODULE_FORMAT_IL_SPIRV || (desc->pConstants && desc->pConstants->numConstants > 0))
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    auto module = make_in<Module>(context);
    module->device = get<Device>(device);
    std::vector<uint32_t> words(desc->inputSize / sizeof(uint32_t));
    memcpy(words.data(), desc->pInputModule, words.size() * sizeof(uint32_t));
    auto outline = outline_of(words);
    const char *failure = why_not_built(outline);
    if (out_log) {
        auto log = std::make_shared<BuildLog>();
        log->text = failure ? failure : "";
        publish(log, out_log);
    }
    if (failure)
        return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    module->outline = *outline;
    remove_nontemporal_hints(words);
    module->words = std::move(words);
    module->options = opencl_options(desc->pBuildFlags);
    return publish(module, out);
}

static ze_result_t zeModuleDestroy(ze_module_handle_t module) {
    ENTER_ALONE(module);
    REQUIRE(get<Module>(module)->kernels == 0, "the module still has kernels");
    return destroy<Module>(module);
}

static ze_result_t zeModuleGetKernelNames(ze_module_handle_t module, uint32_t *count, const char **names) {
    ENTER();
    auto &kernels = get<Module>(module)->outline.kernels;
    std::for_each_n(kernels.begin(), listed(count, names, kernels.size()),
                    [&](auto &kernel) { *names++ = kernel.first.c_str(); });
    return SUCCESS;
}

static ze_result_t zeModuleGetProperties(ze_module_handle_t module, ze_module_properties_t *out) {
    ENTER();
    get<Module>(module);
    CHECK_TYPE(out, MODULE_PROPERTIES);
    cleared(out);
    return SUCCESS;
}

static ze_result_t zeModuleBuildLogDestroy(ze_module_build_log_handle_t log) {
    ENTER_ALONE(log);
    return destroy<BuildLog>(log);
}

static ze_result_t zeModuleBuildLogGetString(ze_module_build_log_handle_t log, size_t *bytes, char *out) {
    ENTER();
    return write_text(get<BuildLog>(log)->text, bytes, out);
}

static ze_result_t zeKernelCreate(ze_module_handle_t handle, const ze_kernel_desc_t *desc,
                                  ze_kernel_handle_t *out) {
    ENTER();
    CHECK_TYPE(desc, KERNEL_DESC);
    auto module = get<Module>(handle);
    auto found = module->outline.kernels.find(desc->pKernelName);
    if (found == module->outline.kernels.end())
        return ZE_RESULT_ERROR_INVALID_KERNEL_NAME;
    auto kernel = std::make_shared<Kernel>();
    kernel->context = module->context;
    kernel->module = module;
    kernel->name = found->first;
    kernel->signature = found->second;
    kernel->arguments.resize(found->second.parameters.size());
    module->kernels++;
    return publish(kernel, out);
}

static ze_result_t zeKernelDestroy(ze_kernel_handle_t kernel) {
    ENTER_ALONE(kernel);
    get<Kernel>(kernel)->module->kernels--;
    return destroy<Kernel>(kernel);
}

static ze_result_t zeKernelSetGroupSize(ze_kernel_handle_t handle, uint32_t x, uint32_t y, uint32_t z) {
    ENTER_ALONE(handle);
    auto kernel = get<Kernel>(handle);
    auto &required = kernel->signature.group_size;
    double items = double(x) * y * z;
    REQUIRE(items > 0 && items <= MAX_GROUP_SIZE, "a group cannot be %u by %u by %u", x, y, z);
    REQUIRE((required[0] == 0 || required == std::array{x, y, z}), "the kernel requires another group size");
    kernel->group_size = {x, y, z};
    return SUCCESS;
}

// SYCL calls this for each kernel of a graph.
static ze_result_t zeKernelSetGlobalOffsetExp(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
    ENTER_ALONE(kernel);
    get<Kernel>(kernel)->offset = {x, y, z};
    return SUCCESS;
}

static ze_result_t zeKernelSuggestGroupSize(ze_kernel_handle_t kernel, uint32_t items, uint32_t, uint32_t,
                                            uint32_t *x, uint32_t *y, uint32_t *z) {
    ENTER();
    get<Kernel>(kernel);
    REQUIRE(items > 0, "the global size is 0");
    *x = MAX_GROUP_SIZE;
    while (items % *x != 0)
        --*x;
    *y = *z = 1;
    return SUCCESS;
}

static ze_result_t zeKernelSetArgumentValue(ze_kernel_handle_t handle, uint32_t index, size_t bytes,
                                            const void *value) {
    ENTER_ALONE(handle);
    auto kernel = get<Kernel>(handle);
    REQUIRE(index < kernel->arguments.size(), "%s has no argument %u", kernel->name.c_str(), index);
    Parameter parameter = kernel->signature.parameters[index];
    size_t expected = parameter.kind == Parameter::POINTER ? sizeof(void *)
                      : parameter.kind == Parameter::VALUE ? parameter.bytes
                                                           : 0;
    REQUIRE(expected == 0 || bytes == expected, "argument %u of %s has %zu bytes, not %zu", index,
            kernel->name.c_str(), expected, bytes);
    kernel->arguments[index] = {parameter.kind, value ? std::string(static_cast<const char *>(value), bytes)
                                                      : std::string(bytes, '\0')};
    return SUCCESS;
}

static ze_result_t zeKernelSetIndirectAccess(ze_kernel_handle_t kernel,
                                             ze_kernel_indirect_access_flags_t flags) {
    ENTER_ALONE(kernel);
    get<Kernel>(kernel)->indirect_access = flags;
    return SUCCESS;
}

static ze_result_t zeKernelGetProperties(ze_kernel_handle_t kernel, ze_kernel_properties_t *out) {
    ENTER();
    CHECK_TYPE(out, KERNEL_PROPERTIES);
    auto &[parameters, group_size] = get<Kernel>(kernel)->signature;
    cleared(out).numKernelArgs = parameters.size();
    out->requiredGroupSizeX = group_size[0];
    out->requiredGroupSizeY = group_size[1];
    out->requiredGroupSizeZ = group_size[2];
    out->maxSubgroupSize = 16;
    out->maxNumSubgroups = MAX_GROUP_SIZE / out->maxSubgroupSize;
    return SUCCESS;
}

static ze_result_t zeKernelGetName(ze_kernel_handle_t kernel, size_t *bytes, char *out) {
    ENTER();
    return write_text(get<Kernel>(kernel)->name, bytes, out);
}

// Replaces each pointer in an argument with that of the bytes behind it.
static void translate(Command &command, const Kernel &kernel, const Device &device, size_t index,
                      std::string &bytes) {
    Parameter parameter = kernel.signature.parameters[index];
    bool is_pointer = parameter.kind == Parameter::POINTER;
    for (size_t offset = 0; offset + sizeof(void *) <= bytes.size(); offset += sizeof(void *)) {
        char *address;
        memcpy(&address, &bytes[offset], sizeof address);
        if (is_pointer ? !address : !(kernel.indirect_access && allocation_at(address)))
            continue;
        Resolved found = resolve(*kernel.context, device, address, 1);
        REQUIRE(found.allocation, "argument %zu of %s is %p, which a device cannot reach", index,
                kernel.name.c_str(), address);
        // Intel's driver maps such memory at another address, and gives the kernel the host's.
        REQUIRE(found.allocation->origin != Allocation::PINNED,
                "argument %zu of %s is an imported pointer, which only copies can use", index,
                kernel.name.c_str());
        REQUIRE(!is_pointer || parameter.bytes == 0 || uintptr_t(address) % parameter.bytes == 0,
                "argument %zu of %s is not aligned to its %zu bytes", index, kernel.name.c_str(),
                parameter.bytes);
        command.uses.push_back(found.allocation);
        command.writes_to_host |= found.is_on_host();
        memcpy(&bytes[offset], &found.contents, sizeof address);
    }
}

void prepare_launch(Command &command, ze_kernel_handle_t handle, const ze_group_count_t &groups,
                    const Context &context, const Device &device) {
    auto kernel = get<Kernel>(handle);
    REQUIRE(kernel->context.get() == &context && kernel->module->device->contains(device),
            "the kernel is for another context or device");
    REQUIRE(kernel->group_size[0] > 0, "%s has no group size", kernel->name.c_str());
    std::array<size_t, 3> items{groups.groupCountX, groups.groupCountY, groups.groupCountZ};
    for (size_t axis = 0; axis < items.size(); axis++) {
        REQUIRE(items[axis] > 0 && items[axis] <= MAX_GROUP_COUNT, "there cannot be %zu groups", items[axis]);
        items[axis] *= kernel->group_size[axis];
    }
    std::vector<Argument> arguments;
    size_t total = 0;
    for (size_t index = 0; index < kernel->arguments.size(); index++) {
        REQUIRE(kernel->arguments[index], "argument %zu of %s is not set", index, kernel->name.c_str());
        auto &[kind, bytes] = arguments.emplace_back(*kernel->arguments[index]);
        if (kind == Parameter::LOCAL)
            continue;
        if (kernel->signature.parameters[index].has_pointers)
            translate(command, *kernel, device, index, bytes);
        total += bytes.size();
    }
    REQUIRE(total <= MAX_ARGUMENTS, "the arguments of %s have %zu bytes", kernel->name.c_str(), total);
    command.uses.push_back(kernel);
    Module &module = *kernel->module;
    auto access = kernel->indirect_access;
    auto program =
        module.programs.try_emplace(access, module.words, module.options, residency(device.card, access));
    command.work = [=, program = &program.first->second, offset = kernel->offset,
                    group_size = kernel->group_size] {
        program->run(kernel->name, arguments, offset, items, group_size);
    };
}

TABLE(Module, ze_module_dditable_t) {
    table.pfnCreate = zeModuleCreate;
    table.pfnDestroy = zeModuleDestroy;
    table.pfnGetProperties = zeModuleGetProperties;
    table.pfnGetKernelNames = zeModuleGetKernelNames;
}

TABLE(ModuleBuildLog, ze_module_build_log_dditable_t) {
    table.pfnDestroy = zeModuleBuildLogDestroy;
    table.pfnGetString = zeModuleBuildLogGetString;
}

TABLE(Kernel, ze_kernel_dditable_t) {
    table.pfnCreate = zeKernelCreate;
    table.pfnDestroy = zeKernelDestroy;
    table.pfnSetGroupSize = zeKernelSetGroupSize;
    table.pfnSuggestGroupSize = zeKernelSuggestGroupSize;
    table.pfnSetArgumentValue = zeKernelSetArgumentValue;
    table.pfnSetIndirectAccess = zeKernelSetIndirectAccess;
    table.pfnGetProperties = zeKernelGetProperties;
    table.pfnGetName = zeKernelGetName;
}

TABLE(KernelExp, ze_kernel_exp_dditable_t) { table.pfnSetGlobalOffsetExp = zeKernelSetGlobalOffsetExp; }

} // namespace driver
