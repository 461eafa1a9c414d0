add_library(swapline_simulation OBJECT
  application.cpp
  fault_schedule.cpp
  faulty_disk.cpp
  kill_schedule.cpp
  ledger.cpp
  main.cpp
  medium.cpp
  rank_schedule.cpp
  recipe.cpp
  tensor_workload.cpp
  trainee.cpp
  training_workload.cpp)
target_link_libraries(swapline_simulation PUBLIC swapline_test_support)

add_executable(swapline_simulator)
target_link_libraries(swapline_simulator PRIVATE swapline_simulation)

if(SWAPLINE_SANITIZERS)
  add_test(NAME Simulator.Faults COMMAND swapline_simulator faults 120)
  add_test(NAME Simulator.Ranks COMMAND swapline_simulator ranks 30)
  return()
endif()
add_test(NAME Simulator.Faults COMMAND swapline_simulator faults 1000)
add_test(NAME Simulator.Ranks COMMAND swapline_simulator ranks 200)
add_test(NAME Simulator.Kills COMMAND swapline_simulator kills 100)

# A simulator with one safeguard cut out of a copy of one source. The copy is linked ahead of the
# library, and so replaces the original. Its test passes if some seed fails.
function(add_mutant name source edit)
  set(original ${PROJECT_SOURCE_DIR}/swapper/store/${source})
  add_custom_command(OUTPUT ${name}.cpp DEPENDS ${original} VERBATIM
    COMMAND sed -E "${edit}" ${original} > ${name}.cpp)
  add_executable(${name} ${name}.cpp)
  target_compile_options(${name} PRIVATE -O0 -w)
  target_link_libraries(${name} PRIVATE swapline_simulation)
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} UNITY_BUILD OFF)
  add_test(NAME Mutant.${name} COMMAND ${name} faults 5000)
  set_tests_properties(Mutant.${name} PROPERTIES PASS_REGULAR_EXPRESSION "seed [0-9]+ fails")
endfunction()

add_mutant(no_data_sync history.cpp [[s/sync_file\(engine_, drives_.file\(drive\)\)/void()/]])
add_mutant(no_manifest_sync directory.cpp [[s/if \(durable\) sync_file/if (false) sync_file/]])
add_mutant(no_sync_after_renaming directory.cpp
  [[s/if \(durable\) sync_directory/if (false) sync_directory/]])
add_mutant(no_sync_after_removing history.cpp [[s/if \(needs_sync\)/if (false)/]])
add_mutant(no_data_checksum drives.cpp [[s/== location.checksum\)/|| true)/]])
add_mutant(no_manifest_checksum encoding.cpp [[s/== checksum_of\(bytes.data\(\), covered\)/|| true/]])
