# Gives each library its own hidden copy of the C++ runtime, so that it exports only its C interface
# and loads beside a host that has another runtime.
#
# The unwinder, libgcc_s, stays shared. With a second copy, the process aborts when an exception of
# the host's, as from its thread pool, reaches one of our handlers.
include(CheckLinkerFlag)

set(TRTRNN_LINK_OPTIONS "LINKER:-z,nodelete" "LINKER:--as-needed" "LINKER:--gc-sections")
check_linker_flag(CXX -static-libstdc++ TRTRNN_HAS_STATIC_RUNTIME)
if(TRTRNN_HAS_STATIC_RUNTIME)
  list(APPEND TRTRNN_LINK_OPTIONS -static-libstdc++)
else()
  message(WARNING
    "The compiler has no static C++ runtime, so the libraries will need this machine's. To use them "
    "on other machines, install it (libstdc++-static on Fedora and RHEL) and build again.")
endif()

add_link_options(${TRTRNN_LINK_OPTIONS} "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map")
set(CMAKE_INSTALL_RPATH "$ORIGIN")
