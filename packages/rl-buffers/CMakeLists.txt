cmake_minimum_required(VERSION 3.18)
project(rl_buffers LANGUAGES CXX)

option(RL_BUFFERS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

# NO_EXTRAS: link-time optimisation gains nothing in a single translation unit.
pybind11_add_module(_core NO_EXTRAS csrc/module.cpp)
target_compile_features(_core PRIVATE cxx_std_20)

if(RL_BUFFERS_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(_core PRIVATE ${sanitizers} -O1 -g -fno-omit-frame-pointer)
  target_link_options(_core PRIVATE ${sanitizers})
elseif(MSVC)
  # NO_EXTRAS also drops this, without which pybind11's templates may overflow an object file's sections.
  target_compile_options(_core PRIVATE /bigobj)
else()
  target_compile_options(_core PRIVATE -O2)
endif()

install(TARGETS _core LIBRARY DESTINATION rl_buffers)
