// Carries Ctrl-C into C++ and C++ exceptions back to Python.
#pragma once

#include <Python.h>

#include <new>
#include <stdexcept>

#include "core/interrupt.hpp"

namespace planner {

// Leaves the exception that stops the work pending in this thread.
inline bool python_wants_to_stop() {
  const PyGILState_STATE gil = PyGILState_Ensure();
  if (PyErr_CheckSignals() == 0) {
    PyObject* cancel = PyImport_ImportModule("planner._native.cancel");
    if (cancel) Py_XDECREF(PyObject_CallMethod(cancel, "raise_if_cancelled", nullptr));
    Py_XDECREF(cancel);
  }
  const bool stop = PyErr_Occurred() != nullptr;
  PyGILState_Release(gil);
  return stop;
}

// Every binding includes this file, so each installs the hook as it is loaded.
[[maybe_unused]] static const bool kHookInstalled =
    (interrupt_requested = python_wants_to_stop, true);

inline void raise_in_python() {
  try {
    throw;
  } catch (const Interrupted&) {
    if (!PyErr_Occurred()) PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

}  // namespace planner
