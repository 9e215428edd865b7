"""What model families write when they reason or call a tool, as data for parsers, grammars and prompts."""

from tailrace_runtime.formats.detection import detect_formats as detect_formats
from tailrace_runtime.formats.detection import reasoning_state as reasoning_state
from tailrace_runtime.formats.registry import UnknownFormat as UnknownFormat
from tailrace_runtime.formats.registry import reasoning_format as reasoning_format
from tailrace_runtime.formats.registry import reasoning_formats as reasoning_formats
from tailrace_runtime.formats.registry import reasoning_in_force as reasoning_in_force
from tailrace_runtime.formats.registry import tool_format as tool_format
from tailrace_runtime.formats.registry import tool_formats as tool_formats
from tailrace_runtime.formats.rows import CALL_ID as CALL_ID
from tailrace_runtime.formats.rows import INDEX as INDEX
from tailrace_runtime.formats.rows import NAME as NAME
from tailrace_runtime.formats.rows import Envelope as Envelope
from tailrace_runtime.formats.rows import Frames as Frames
from tailrace_runtime.formats.rows import Json as Json
from tailrace_runtime.formats.rows import Literals as Literals
from tailrace_runtime.formats.rows import Nested as Nested
from tailrace_runtime.formats.rows import ReasoningFormat as ReasoningFormat
from tailrace_runtime.formats.rows import Tagged as Tagged
from tailrace_runtime.formats.rows import ToolFormat as ToolFormat
from tailrace_runtime.formats.rows import joined as joined
from tailrace_runtime.formats.rows import markers_of as markers_of
from tailrace_runtime.formats.slips import slips_of as slips_of
from tailrace_runtime.formats.slips import unopened_calls as unopened_calls
