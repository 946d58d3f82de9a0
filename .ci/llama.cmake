# A quick build of llama-cpp-python for the tests. CMake reads this file after each project() call.
set(LLAMA_BUILD_COMMON OFF)  # the package forces it on, and kenroute uses none of it
# The arithmetic is all in ggml. The rest compiles several times faster unoptimised.
if(PROJECT_NAME STREQUAL "ggml")
    set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
else()
    set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
endif()
