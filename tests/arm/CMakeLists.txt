# Builds the product's libraries as `pip install` does, and a program that runs their ops.
cmake_minimum_required(VERSION 3.26)
project(arm LANGUAGES CXX)

set(CMAKE_BUILD_TYPE Release)
add_subdirectory(../../plugins plugins)

add_executable(server server.cpp)
target_compile_features(server PRIVATE cxx_std_20)
target_compile_options(server PRIVATE -Wall -Wextra -O1)
target_include_directories(server PRIVATE ../../plugins)
target_link_libraries(server PRIVATE trtrnn trtrnn_openmp)
