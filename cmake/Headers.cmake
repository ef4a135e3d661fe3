# Finds the folder that holds `header`, for the cache variable `variable`. A folder that the user
# sets wins, which is also the offline build. Otherwise a pinned conda-forge package is fetched.
function(find_headers variable header suffix spec sha256)
  set(${variable} "$ENV{${variable}}" CACHE PATH "The folder that holds ${header}")
  set(folder "${${variable}}")
  if(NOT folder)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch_headers.py ${spec}
              ${sha256}
      OUTPUT_VARIABLE folder
      RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "Could not fetch ${spec}: set ${variable} to the folder with ${header}")
    endif()
    string(APPEND folder "${suffix}")
  endif()
  if(NOT EXISTS "${folder}/${header}")
    message(FATAL_ERROR "${variable} is ${folder}, but that folder has no ${header}")
  endif()
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

find_headers(
  ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h /onnxruntime/core/session "onnxruntime-cpp ==1.20.1"
  7f922be30f5aa09c14ca836f69dc31114d20fbcc44271eb7b4ee4a73c3693541)
find_headers(HIGHWAY_INCLUDE_DIR hwy/highway.h "" "libhwy ==1.4.0"
             06ab9eb5db305b29f0f671dced4a43eca4b0c1990351bad963d25341057f74d4)
