"""The front end, which is the process that clients talk to.

api/ speaks HTTP, text/ turns text into tokens and back, and link.py passes the tokens to the scheduler
process. cluster/ runs several such servers behind one gateway. launch.py puts the parts together.
"""
