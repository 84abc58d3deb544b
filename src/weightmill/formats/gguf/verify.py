from weightmill.verification.gguf.model import plan as plan
from weightmill.verification.gguf.model import projector_plan as projector_plan
from weightmill.verification.gguf.model import recognise as recognise
