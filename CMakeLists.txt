# The bundle's two extensions.
cmake_minimum_required(VERSION 3.18)
project(rl_layers LANGUAGES CXX)

add_subdirectory(packages/rl-buffers)
add_subdirectory(packages/rl-trainers)
