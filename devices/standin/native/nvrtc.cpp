// The stand-in for NVRTC. The kernels were compiled for the host with this library, so its "machine
// code" only names an architecture, and the figures in its log mean nothing.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <iterator>

#include "emulator.h"

using namespace standin;

namespace {

enum Status { SUCCESS = 0, INVALID_OPTION = 5 };
constexpr int ARCHS[] = {75, 80, 86, 89, 90, 120};

struct Program {
    std::string image, log;
};

Status size_of(const std::string& text, size_t* size) {
    *size = text.size() + 1;
    return SUCCESS;
}

Status copy_out(const std::string& text, char* to) {
    strcpy(to, text.c_str());
    return SUCCESS;
}

}  // namespace

EXPORT Status nvrtcVersion(int* major, int* minor) {
    *major = settings().nvrtc_version / 100;
    *minor = settings().nvrtc_version % 100;
    return SUCCESS;
}

EXPORT Status nvrtcGetNumSupportedArchs(int* count) {
    *count = std::size(ARCHS);
    return SUCCESS;
}

EXPORT Status nvrtcGetSupportedArchs(int* archs) {
    std::copy(std::begin(ARCHS), std::end(ARCHS), archs);
    return SUCCESS;
}

EXPORT Status nvrtcCreateProgram(Program** program, const char*, const char*, int,
                                 const char* const*, const char* const*) {
    *program = new Program;
    return SUCCESS;
}

EXPORT Status nvrtcDestroyProgram(Program** program) {
    delete *program;
    *program = nullptr;
    return SUCCESS;
}

EXPORT Status nvrtcCompileProgram(Program* program, int count, const char* const* options) {
    long arch = 0;
    for (int i = 0; i < count; i++) sscanf(options[i], "--gpu-architecture=sm_%ld", &arch);
    if (std::find(std::begin(ARCHS), std::end(ARCHS), arch) == std::end(ARCHS))
        return INVALID_OPTION;
    note("compile %ld", arch);
    char image[64];
    snprintf(image, sizeof image, IMAGE_FORMAT, arch);
    program->image = image;
    for (const Kernel& kernel : kernels()) {
        program->log += std::string("ptxas info    : Compiling entry function '") + kernel.name +
                        "'\n    0 bytes spill stores\nptxas info    : Used 1 registers\n";
    }
    return SUCCESS;
}

EXPORT Status nvrtcGetProgramLogSize(Program* program, size_t* size) {
    return size_of(program->log, size);
}
EXPORT Status nvrtcGetProgramLog(Program* program, char* to) { return copy_out(program->log, to); }
EXPORT Status nvrtcGetCUBINSize(Program* program, size_t* size) {
    return size_of(program->image, size);
}
EXPORT Status nvrtcGetCUBIN(Program* program, char* to) { return copy_out(program->image, to); }
