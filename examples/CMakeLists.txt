# Builds the quick start against an installed Cohort:
#   cmake -S examples -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(quickstart CXX)

find_package(Cohort 0.1 REQUIRED COMPONENTS mpi)

add_executable(quickstart quickstart.cc)
target_link_libraries(quickstart PRIVATE Cohort::mpi)
