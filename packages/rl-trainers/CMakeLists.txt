cmake_minimum_required(VERSION 3.18)
project(rl_trainers LANGUAGES CXX)

option(RL_TRAINERS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

# NO_EXTRAS: link-time optimisation would mix code that was built for different instruction sets.
pybind11_add_module(_executor NO_EXTRAS csrc/module.cpp)
target_compile_features(_executor PRIVATE cxx_std_20)

if(MSVC)
  target_compile_options(_executor PRIVATE /bigobj)
  set(arithmetic /O2 /fp:precise)
  set(avx2 /arch:AVX2)
  set(avx512 /arch:AVX512)
else()
  target_compile_options(_executor PRIVATE -O2)
  # These let loops vectorise, and change no result. Only explicit multiply-adds are fused.
  set(arithmetic -O3 -fno-math-errno -fno-trapping-math -fno-strict-aliasing -ffp-contract=off)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # These passes fold a clamp's constant into all that follows it, which triples the work of a vector.
    list(APPEND arithmetic -fno-thread-jumps -fno-tree-pre)
  endif()
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
endif()

if(RL_TRAINERS_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  list(APPEND arithmetic ${sanitizers} -O1 -g -fno-omit-frame-pointer)
  target_compile_options(_executor PRIVATE ${sanitizers} -O1 -g -fno-omit-frame-pointer)
  target_link_options(_executor PRIVATE ${sanitizers})
endif()

set(instruction_sets plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  list(APPEND instruction_sets avx2 avx512)
  target_compile_definitions(_executor PRIVATE EXECUTOR_X86)
endif()

foreach(name ${instruction_sets})
  add_library(kernels_${name} OBJECT csrc/kernels.cpp)
  set_target_properties(kernels_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_features(kernels_${name} PRIVATE cxx_std_20)
  target_compile_definitions(kernels_${name} PRIVATE KERNELS=kernels_${name})
  target_compile_options(kernels_${name} PRIVATE ${arithmetic} ${${name}})
  target_link_libraries(_executor PRIVATE kernels_${name})
endforeach()

install(TARGETS _executor LIBRARY DESTINATION rl_trainers/capture)
